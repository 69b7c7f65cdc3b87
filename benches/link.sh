#!/usr/bin/env bash
# Times a training step over TCP, in a private network namespace limited to RATE each way. Needs
# Linux, Open MPI and iproute2, and either root or user namespaces. A delay needs Python and TUN.
set -euo pipefail
cd "$(dirname "$0")/.."
source benches/common.sh

rate_pattern='^(([1-9][0-9]{0,5})([mg]bit)|unlimited)$'

usage() {
    cat >&2 <<END
usage: $0 RATE [DELAY_MS] [OPTION...] [CASE...]

RATE is such as 100mbit, 1gbit or unlimited, and DELAY_MS is the delay one way.
A case is local, or a compression, which may end in _overlap, _sharded, _delayed or _all_delayed. PyTorch's are
torch_local, torch_dense, torch_fp16, torch_powersgd1 and torch_powersgd4. They need Python 3.11 and
some gigabytes in a scratch folder, which PEERS_DIR can name.

  --model mlp|transformer
  --layers N      The transformer's layers.
  --optimizer sgd|adam
  --rounds N      The turns of each case.
  --checkpoint    Time a broadcast, saves and loads in place of the steps.
  --memory        Give the peak memory of one case under Adam.
  --pacing BOOL   Give the time that the others compute beside a slow rank, for one case.

With a delay, a case may start with iroh_ to go over iroh and not MPI. RANKS then sets another number of ranks
than 2, MTU the size of a packet, LOSS the percentage that is lost, and QUEUE_MS the length of the link's queue.
STOCK_TCP=1 keeps the kernel's TCP settings, and FEATURES can name Cargo features that are built already.
END
    exit 2
}

[[ ${1-} =~ $rate_pattern ]] || usage
rate=$1 delay='' ranks=${RANKS:-2}
shift
if [[ ${1-} =~ ^[0-9]+(\.[0-9]+)?$ ]]; then
    delay=$1
    shift
    need python3
fi
[[ $ranks == 2 || ($ranks =~ ^[3-9]$ && -n $delay) ]] || usage
need cargo mpirun unshare ip tc

features=${FEATURES:-mpi}
[[ " $*" != *" iroh_"* ]] || { [[ -n $delay ]] || usage; features+=,iroh; export BURN_COMPRESS_SEPARATE_RUNS=1; }
program=$(program_of link "$features")
# shellcheck disable=SC2016 # Each rank's shell expands these.
command=(mpirun --allow-run-as-root --oversubscribe -np "$ranks" --mca pml ob1 --mca btl "tcp,self"
    bash -c 'own=($INTERFACES); OMPI_MCA_btl_tcp_if_include=${own[OMPI_COMM_WORLD_RANK]} exec "$@"' bash
    "$program")
if [[ " $*" == *" torch_"* ]]; then
    install_peers
    command=("$PEERS/bin/python" benches/peers/step.py --ours "$(printf '%s\n' "${command[@]}")")
fi

namespace=(unshare --net)
[ "$(id -u)" -eq 0 ] || namespace+=(--map-root-user)
[[ $rate =~ $rate_pattern ]]
case ${BASH_REMATCH[3]} in
mbit) megabits=${BASH_REMATCH[2]} ;;
gbit) megabits=$((1000 * BASH_REMATCH[2])) ;;
*) megabits=inf ;;
esac
if [[ -n $delay ]]; then
    exec "${namespace[@]}" python3 benches/relay.py "$(program_of wire "$features")" "$megabits" "$delay" "$ranks" "${command[@]}" "$@"
fi
# Both directions pass through the loopback's one queue, so it gets twice the rate.
# shellcheck disable=SC2016 # The inner shell expands these.
INTERFACES='lo lo' exec "${namespace[@]}" sh -ec '
    ip link set lo up
    [ "$1" = inf ] || tc qdisc add dev lo root tbf rate $((2 * $1))mbit burst 1mb latency 100ms
    shift
    exec "$@"
' sh "$megabits" "${command[@]}" "$@"
