# shellcheck shell=bash
# The one build that has every feature that runs without a GPU. Source it after common.sh, and pass
# "${checks[@]}" to Cargo.

source benches/bundle/edited_copy.sh

install mesa-vulkan-drivers libvulkan1 libopenmpi-dev openmpi-bin libclang-dev pkg-config g++

export CARGO_INCREMENTAL=0 RUSTC_WORKSPACE_WRAPPER=$PWD/.ci/rustc

# CubeCL's threads spin while they wait for each other. With few cores, that takes half the time of
# the tests on wgpu. In this copy they soon sleep.
mkdir -p "$CARGO_TARGET_DIR"
patient=$(realpath "$CARGO_TARGET_DIR")/cubecl-common
edited_copy cubecl-common "$patient" src/device/handle/channel.rs \
    's/\(const SPIN_BUDGET_SERVER: u32 = \)[0-9_]*;/\11;/
    s/\(const YIELD_BUDGET_SERVER: u32 = \)[0-9_]*;/\11;/
    s/\(const PARK_STEP_SERVER: Duration = \).*;/\1Duration::from_millis(20);/'

# shellcheck disable=SC2034 # The scripts use it.
checks=(--profile checks --features "ndarray,_checks,iroh,mpi,tui,tokenizers" --config "paths=['$patient']")
