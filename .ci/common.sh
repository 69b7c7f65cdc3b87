# shellcheck shell=bash
# What the checks share. Source it from the repository's root.

# Burn builds slowly, so the build outlives the checkout.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/burn-compress/target}"

# CubeCL's compilers make many errors that they handle, and each would capture a backtrace.
export RUST_LIB_BACKTRACE=0

# Mesa's software Vulkan needs this folder. The checks use it for scratch too.
XDG_RUNTIME_DIR=$(mktemp -d)
export XDG_RUNTIME_DIR

# The process groups of the jobs in the background, by name.
declare -A running=()
clean_up() {
    for group in "${running[@]}"; do
        kill -- "-$group" 2>/dev/null || true
    done
    rm -rf "$XDG_RUNTIME_DIR"
}
trap clean_up EXIT

# step COMMAND...: announces it, and notes its seconds on the clock and on the cores.
step() {
    printf '\n== [%d s] %s\n' $SECONDS "$*"
    local words="$*"
    local TIMEFORMAT="%0R %0U %0S ${words//[%$'\n']/}"
    # In a subshell, a job that ends in the background meanwhile does not count.
    (time "$@" 2>&3 3>&-) 3>&2 2>>"$XDG_RUNTIME_DIR/times"
}

# Steps overlap, so it is the seconds on the cores that add up.
print_times() {
    printf '\n== Passed in %d s\n%6s %6s\n' $SECONDS clock cores
    awk '$1 >= 5 { clock = $1; cores = $2 + $3; sub(/^[^ ]+ [^ ]+ [^ ]+ /, ""); printf "%6d %6d  %s\n", clock, cores, $0 }' \
        "$XDG_RUNTIME_DIR/times"
}

# start NAME COMMAND...: runs it in the background, on what the other steps leave of the cores.
start() {
    set -m
    (
        renice -n 19 -p $BASHPID >/dev/null
        "${@:2}"
    ) </dev/null >"$XDG_RUNTIME_DIR/$1.log" 2>&1 &
    running[$1]=$!
    set +m
}

# finish NAME: waits for that job, prints its output, and fails if it did.
finish() {
    local status=0
    wait "${running[$1]}" || status=$?
    unset "running[$1]"
    cat "$XDG_RUNTIME_DIR/$1.log"
    return $status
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
