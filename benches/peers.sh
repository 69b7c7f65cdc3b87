#!/usr/bin/env bash
# Times this crate beside PyTorch and ONNX Runtime: the int8 layer, and a training step at 1 Gbit/s.
# `shapes` looks for cliffs in the layer's speed, and `training` times its integer backward pass.
# `encoders` times whole models.
# `pretrained TEXT MODEL...` scores models from Hugging Face with our layer in place of theirs.
# With `loss TEXT`, it trains the char_lm example's model under PyTorch's PowerSGD hook instead.
# Needs Linux, two cores and Python 3.11 or later. The step also needs what link.sh does.
# The peers take some gigabytes in a scratch folder, which PEERS_DIR can name.
set -euo pipefail
cd "$(dirname "$0")/.."
source benches/common.sh

part=${1:-both}
if [[ $# -eq 2 && $part == loss ]]; then
    text=$(cd "$OLDPWD" && realpath -e "$2")
    install_peers
    GLOO_SOCKET_IFNAME=lo exec "$PEERS/bin/python" benches/peers/char_lm.py "$text"
fi
if [[ $# -ge 3 && $part == pretrained ]]; then
    text=$(cd "$OLDPWD" && realpath -e "$2")
    install_peers
    exec "$PEERS/bin/python" benches/peers/pretrained.py "$(program_of pretrained flex)" "$text" "${@:3}"
fi
if [[ $# -gt 1 || ! $part =~ ^(linear|shapes|training|encoders|step|both)$ ]]; then
    echo "usage: $0 [linear|shapes|training|encoders|step|loss TEXT|pretrained TEXT MODEL...]" >&2
    exit 2
fi
need cargo python3
features=flex
if [[ $part == step || $part == both ]]; then
    need mpirun unshare ip tc
    features=mpi
fi

install_peers

grep -m1 'model name' /proc/cpuinfo || true
case $part in
linear | both) "$PEERS/bin/python" benches/peers/linear.py "$(program_of peers $features)" ;;
shapes) "$PEERS/bin/python" benches/peers/shapes.py "$(program_of peers $features)" ;;
encoders) "$PEERS/bin/python" benches/peers/encoders.py "$(program_of encoders $features)" ;;
training) "$PEERS/bin/python" benches/peers/training.py "$(program_of training $features)" ;;
esac
if [ $features = mpi ]; then
    benches/link.sh 1gbit --rounds 9 local none 4bit 1bit torch_{local,dense,fp16,powersgd4,powersgd1}
fi
