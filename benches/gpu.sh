#!/usr/bin/env bash
# Runs the tests and the benchmarks on this machine's GPU, and prints a table. Further arguments go
# to bundle/run.sh. FEATURES and PROFILE replace what Cargo builds with.
set -euo pipefail
caller=$PWD
cd "$(dirname "$0")/.."
source benches/bundle/stage.sh

if [[ ! ${1-} =~ ^(cuda|vulkan|wgpu)$ ]]; then
    echo "usage: $0 cuda|vulkan|wgpu [--smoke] [PART...]" >&2
    exit 2
fi
folder=$TARGET_FOLDER/gpu
rm -rf "${folder:?}"/{bin,tests}
stage_scripts "$folder"
# Without autotune, Burn's own layers run slower than they can.
programs=$(build_programs cargo --features "${FEATURES:-$1,burn/autotune}" --profile "${PROFILE:-release}")
while read -r program; do
    name=$(basename "$program")
    name=${name%-*}
    ln -s "$program" "$folder/bin/${name/burn_compress/unit}"
done <<<"$programs"
cd "$caller"
exec "$folder/run.sh" "$@"
