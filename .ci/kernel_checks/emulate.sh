#!/usr/bin/env bash
# Runs one tensor-core kernel's CUDA C++ through emulate.cpp, with its memory accesses checked.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

shared_bytes=$(basename "$1" | cut -d. -f2)
sed -E -e "s/extern __shared__ __align__\(16\) char (\w+)\[\];/alignas(16) static char \1[$shared_bytes];/" \
    -e 's/asm volatile\("mma[^:]*: "=r"\((\w+)[^:]*: "r"\((\w+)\.i_0\)[^v]*(v\w+\.i_[1-3][^v]*){3}(\w+)\.i_0[^v]*v\w+\.i_1[^v]*(\w+)\.i_0.*/mma(\1, \2, \4, \5);/' \
    "$1" >"$folder/kernel.cu"
read -r units name < <(sed -nE 's/.*__launch_bounds__\(([0-9]+)\) +(\w+).*/\1 \2/p' "$1")
has_parts=0
[[ $(basename "$1") != *-rotated-* ]] || has_parts=1
g++ -std=c++20 -w -fsanitize=address -fno-sanitize-address-use-after-scope --param asan-stack=0 -pthread \
    -DSOURCE="\"$folder/kernel.cu\"" -DNAME="$name" -DUNITS="$units" -DHAS_PARTS=$has_parts \
    "$(dirname "$0")/emulate.cpp" -o "$folder/kernel"
ASAN_OPTIONS=detect_leaks=0 timeout 30m "$folder/kernel" || { echo "$1 failed" >&2 && exit 1; }
