# shellcheck shell=bash
# What the checks share. Source it from the repository's root.

# Burn builds slowly, so the build outlives the checkout.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/burn-compress/target}"

# Mesa's software Vulkan needs this folder. The checks use it for scratch too.
XDG_RUNTIME_DIR=$(mktemp -d)
export XDG_RUNTIME_DIR
trap 'rm -rf "$XDG_RUNTIME_DIR"' EXIT

# shellcheck disable=SC2034 # The scripts use it.
all_backends=(--features ndarray,_checks)

step() {
    printf '\n== [%d s] %s\n' $SECONDS "$*"
    "$@"
}

# install PACKAGE...: from Debian.
install() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local as_root=()
    [ "$(id -u)" -eq 0 ] || as_root=(sudo)
    step "${as_root[@]}" apt-get update -qq
    step "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$@"
}

# python_with FOLDER PIP_ARGUMENT...: makes a virtual environment there.
python_with() {
    install python3-venv
    "$1/bin/pip" --version >/dev/null 2>&1 || step python3 -m venv --clear "$1"
    step "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# assemble FOLDER: puts its CUDA C++ or PTX through NVIDIA's tools.
assemble() {
    python_with "$CARGO_TARGET_DIR/nvidia-tools" -r .ci/kernel_checks/requirements.txt
    step "$CARGO_TARGET_DIR/nvidia-tools/bin/python" .ci/kernel_checks/assemble.py "$1"
}
