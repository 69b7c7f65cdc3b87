# shellcheck shell=bash
# What the benchmark scripts share.

PATH=$PATH:/usr/sbin:/sbin

# need TOOL...: stops unless all are installed.
need() {
    for tool in "$@"; do
        command -v "$tool" >/dev/null || { echo "$0: $tool is not installed" >&2; exit 1; }
    done
}

# program_of BENCH FEATURES: builds a benchmark, and prints where it is.
program_of() {
    cargo bench --bench "$1" --features "$2" --no-run --message-format json-render-diagnostics |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

PEERS=${PEERS_DIR:-${CARGO_TARGET_DIR:-target}/peers}

# install_peers: PyTorch and ONNX Runtime, in a virtual environment at PEERS.
install_peers() {
    need python3
    [ -x "$PEERS/bin/pip" ] || python3 -m venv "$PEERS"
    "$PEERS/bin/pip" install --quiet --disable-pip-version-check -r benches/peers/requirements.txt
}
