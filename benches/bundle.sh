#!/usr/bin/env bash
# Builds an archive that tests and times a GPU on a host with no Rust, network or checkout.
set -euo pipefail

if [[ $# -ne 1 || $1 == -* ]]; then
    echo "usage: $0 FILE" >&2
    exit 2
fi
archive=$(realpath -m "$1")
if [[ -d $archive || ! -w $(dirname "$archive") ]]; then
    echo "$0: cannot write the file $1" >&2
    exit 1
fi
cd "$(dirname "$0")/.."
source benches/common.sh
source benches/bundle/portable.sh
need cargo cc objcopy tar xz

readonly MOST_BYTES=$((48 << 20))
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

prepare_portable
build_programs portable_cargo >/dev/null
stage_scripts "$folder/files"
link_programs "$folder/files"
tar -C "$folder/files" --owner=0 --group=0 -c . | xz --threads=0 --x86 --lzma2=preset=4 >"$folder/archive"
bytes=$(wc -c <"$folder/archive")
if ((bytes > MOST_BYTES)); then
    echo "$0: the archive has $bytes bytes, and may have $MOST_BYTES" >&2
    exit 1
fi
mv "$folder/archive" "$archive"
echo "$1 has $((bytes >> 20)) MiB. On the GPU's host: tar -xf $(basename "$1") && ./run.sh"
