#!/usr/bin/env bash
# Times this crate beside PyTorch and ONNX Runtime: the int8 layer, and a training step at 1 Gbit/s.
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
if [[ $# -gt 1 || ! $part =~ ^(linear|step|both)$ ]]; then
    echo "usage: $0 [linear|step|loss TEXT]" >&2
    exit 2
fi
need cargo python3
features=flex
if [ "$part" != linear ]; then
    need mpirun unshare ip tc
    features=mpi
fi

install_peers

grep -m1 'model name' /proc/cpuinfo || true
if [ "$part" != step ]; then
    program=$(program_of peers $features)
    "$PEERS/bin/python" benches/peers/linear.py "$program"
fi
if [ "$part" != linear ]; then
    benches/link.sh 1gbit --rounds 9 local none 4bit 1bit torch_{local,dense,fp16,powersgd4,powersgd1}
fi
