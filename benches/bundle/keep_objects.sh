#!/usr/bin/env bash
# Stands in for the linker. It keeps a program's objects under $OBJECTS with `main` renamed, and
# lists its libraries, so that all programs can be linked as one.
set -euo pipefail

arguments=("$@")
for index in "${!arguments[@]}"; do
    [[ ${arguments[index]} != -o ]] || output=${arguments[index + 1]}
done
name=$(basename "${output%-*}")
folder=$OBJECTS/$name
rm -rf "$folder"
mkdir -p "$folder"
for argument; do
    case $argument in
    *.o) objcopy --redefine-sym "main=main_of_$name" "$argument" "$folder/$(basename "$argument")" ;;
    *.rlib) echo "$argument" >>"$folder/libraries" ;;
    esac
done
touch "$output"
