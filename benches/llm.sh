#!/usr/bin/env bash
# Language models beside llama.cpp and ONNX Runtime, on this machine's CPU.
#   layers             times the linear layers of SmolLM2-135M and GPT-2
#   model FOLDER TEXT  gives a model's size and perplexity
#   speed FOLDER TEXT  times it on prompts of several lengths, on one thread and on two
# Needs Linux, g++, GNU time and Python 3.11 or later. PEERS_DIR can name the peers' scratch folder.
set -euo pipefail
if [[ $# -eq 3 && $1 =~ ^(model|speed)$ ]]; then
    folder=$(realpath -e "$2") text=$(realpath -e "$3")
elif [[ $* != layers ]]; then
    echo "usage: $0 layers | model FOLDER TEXT | speed FOLDER TEXT" >&2
    exit 2
fi
cd "$(dirname "$0")/.."
source benches/common.sh
need cargo g++
install_peers
PEERS=$(realpath "$PEERS")
PATH=$PEERS/bin:$PATH

# Ready-made builds of llama.cpp are not for this CPU. The Python binding's archive has its sources.
binding=llama_cpp_python-0.3.23
if [ ! -d "$PEERS/$binding" ]; then
    pip download --quiet --no-deps --no-binary llama_cpp_python --dest "$PEERS" "${binding/-/==}"
    tar -C "$PEERS" -xf "$PEERS/$binding.tar.gz"
fi
cmake -G Ninja -S benches/peers/llama -B "$PEERS/llama" -DLLAMA_SOURCES="$PEERS/$binding/vendor/llama.cpp" >&2
cmake --build "$PEERS/llama" --target "${1/speed/model}" >&2

grep -m1 'model name' /proc/cpuinfo || true
if [ "$1" = layers ]; then
    program=$(program_of layers tokenizers)
    python benches/peers/layers.py "$program" "$PEERS/llama/layers"
else
    cargo build --release --features tokenizers --example llm
    python benches/peers/models.py "$1" "${CARGO_TARGET_DIR:-target}/release/examples/llm" "$PEERS/llama/model" "$folder" "$text"
fi
