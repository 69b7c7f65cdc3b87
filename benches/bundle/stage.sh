# shellcheck shell=bash
# Lays out a folder for run.sh. Source it from the repository's root.

TARGET_FOLDER=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# build_programs CARGO ARGUMENT...: builds with that Cargo command, and prints where the programs are.
build_programs() {
    local options=("${@:2}" --message-format json-render-diagnostics)
    {
        "$1" test "${options[@]}" --no-run --lib --test suite --bench codecs --bench linear --bench step &&
            "$1" build "${options[@]}" --example mnist
    } | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

# stage_scripts FOLDER: all but the programs, which go in FOLDER/bin.
stage_scripts() {
    mkdir -p "$1/bin" "$1/tests"
    cp -r tests/fixtures "$1/tests"
    cp benches/bundle/{run.sh,table.awk} benches/peers/gpu.py "$1"
    cp examples/mnist/sample/README.md "$1/MNIST.md"
}
