#!/usr/bin/env bash
# Tests and times a GPU, and prints a table.
set -uo pipefail

readonly PARTS=(kernels ops layer-tests training-tests codecs layers step mnist peers)
readonly OP_TESTS=(quantize:: top_k:: cntk:: matrix::)
readonly LAYER_TESTS=(linear:: linear_state:: linear_training:: integer_backward:: frozen:: rotated:: blocks:: twins:: multiplier:: cntk_symmetric::)

usage() {
    cat <<END
usage: $0 [cuda|vulkan] [OPTION...] [PART...]

It uses CUDA if there is an NVIDIA driver, and otherwise Vulkan. With no part it runs them all:
  ${PARTS[*]}
Two more run only by name: huge tests a layer of 2^30 weights and needs 24 GB on the card, and
table prints the results so far.

  --smoke          Small sizes, to try the benchmarks. A software adapter always gets them.
  --mnist DIR      Train on the four MNIST files in DIR, in place of the sample.
  --logs DIR       Keep each part's output there. The default is logs, beside this script.
  --limit SECONDS  End a part after so long. The default is 460.

On CUDA, kernels are compiled by the toolkit's NVRTC. For CubeCL's default compiler, set LLVM_PREFIX
to a folder that has lib/libLLVM.so.23.1. Either needs the toolkit in /usr/local/cuda or CUDA_PATH.
END
}

refuse() {
    echo "$0: $1" >&2
    exit 2
}

here=$(realpath "$(dirname "$0")")
backend='' logs=$here/logs limit=460 parts=() bench_options=()
# A software adapter needs a minute for each epoch of the sample.
mnist_options=(--epochs 5)
while (($# > 0)); do
    [[ ! $1 =~ ^--(mnist|logs|limit|threads)$ || -n ${2-} ]] || refuse "$1 needs a value"
    case $1 in
    cuda | vulkan | wgpu | cpu) backend=$1 ;;
    --smoke) bench_options+=("$1") ;;
    --threads) bench_options+=("$1" "$2") && shift ;;
    --threads=*) bench_options+=("$1") ;;
    --mnist) mnist_options=(--data "$(realpath -m "$2")") && shift ;;
    --logs) logs=$(realpath -m "$2") && shift ;;
    --limit) limit=$2 && shift ;;
    -h | --help) usage && exit ;;
    *)
        [[ " ${PARTS[*]} huge table " == *" $1 "* ]] || refuse "$1 is no backend, option or part; see --help"
        parts+=("$1")
        ;;
    esac
    shift
done
[[ $limit =~ ^[1-9][0-9]*$ ]] || refuse "--limit takes whole seconds, not $limit"
((${#parts[@]} > 0)) || parts=("${PARTS[@]}")
if [[ -z $backend ]]; then
    backend=vulkan
    nvidia-smi -L >/dev/null 2>&1 && backend=cuda
fi
device=${backend/vulkan/wgpu}

cd "$here" || exit
# The tests look for their fixtures there, and Burn puts its own tensors on that device.
export CARGO_MANIFEST_DIR=$here BURN_DEVICE=$device RUST_BACKTRACE=${RUST_BACKTRACE:-0}
compiler=$backend
if [[ -d no-llvm ]]; then
    libraries=$here/no-llvm
    if [[ -n ${LLVM_PREFIX-} ]]; then
        libraries=$LLVM_PREFIX/lib
        [[ -e $libraries/libLLVM.so.23.1 ]] || refuse "LLVM_PREFIX has no lib/libLLVM.so.23.1"
    elif [[ $backend == cuda ]]; then
        export CUBECL_CUDA_NVRTC=1
        compiler=cuda-nvrtc
    fi
    # Only for our programs, since Python has its own copies of these libraries.
    libraries+=:${CUDA_PATH:-/usr/local/cuda}/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
logs+=/$compiler
mkdir -p "$logs" || exit
# Mesa needs this folder.
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-$logs}

# limited PROGRAM ARGUMENT...
limited() { timeout --foreground --kill-after 10 "$limit" "$@"; }
trap 'exit 130' INT
ours() { LD_LIBRARY_PATH=${libraries-${LD_LIBRARY_PATH-}} limited "bin/$1" "${@:2}"; }

# Only the benchmarks need the fastest of Burn's kernels.
untuned() { CUBECL_NO_AUTOTUNE=1 ours "$@"; }

# tests_in MODULE...: their tests on this backend.
tests_in() { untuned suite "${@/%/$device::}"; }

run_part() {
    case $1 in
    kernels) ours unit kernels::cube:: ops:: compat::handover:: reduce::factoring:: --skip ::targets:: ;;
    ops) tests_in "${OP_TESTS[@]}" ;;
    layer-tests) tests_in "${LAYER_TESTS[@]}" ;;
    training-tests)
        local others=("${OP_TESTS[@]}" "${LAYER_TESTS[@]}")
        others=("${others[@]/%/$device::}")
        # Each device that the first tests make leaves threads that would slow the others down.
        tests_in device_faults:: device_faults::lost:: &&
            untuned suite "::$device::" --skip huge:: --skip device_faults:: "${others[@]/#/--skip=}"
        ;;
    huge) untuned suite --ignored --test-threads 1 "huge::$device::" ;;
    codecs | step) ours "$1" --device "$device" "${bench_options[@]}" ;;
    layers) ours linear --device "$device" "${bench_options[@]}" ;;
    mnist) untuned mnist --device "$device" "${mnist_options[@]}" ;;
    peers)
        if python3 -c 'import importlib.util as u; exit(u.find_spec("torch") is None)' 2>/dev/null; then
            limited python3 gpu.py
        else
            echo 'absent: python3 has no PyTorch'
        fi
        ;;
    esac
}

# A line "driver CARD, VERSION" for each card that the backend can see.
drivers() {
    nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | sed 's/^/driver /'
    [[ $backend == cuda ]] || vulkaninfo --summary |
        awk -F ' += ' '/deviceName/ { card = $2 } /driverInfo/ { print "driver " card ", " $2 }'
} 2>/dev/null

for part in "${parts[@]}"; do
    [[ $part != table ]] || continue
    log=$logs/$part.log
    SECONDS=0
    run_part "$part" >"$log" 2>&1 </dev/null
    case $?,$((SECONDS >= limit)) in
    0,*) verdict=passed ;;
    *,1) verdict=HUNG ;;
    *) verdict=FAILED ;;
    esac
    # A program that was built without this backend has no test of that name, and passes.
    grep -q '^running 0 tests' "$log" && verdict=FAILED
    echo "$part: $verdict in $SECONDS s" >&2
    if [[ $verdict != passed ]]; then
        tail -n 15 "$log" | cut -c 1-200 | sed 's/^/    /' >&2
    fi
    printf '\npart %s %s\n' "$part" "$verdict" >>"$log"
done

shopt -s nullglob
awk -v backend="$compiler" -f table.awk <(drivers) "$logs"/*.log
