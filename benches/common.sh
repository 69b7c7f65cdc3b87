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

RATE_PATTERN='^(([1-9][0-9]{0,5})([mg]bit)|unlimited)$'

# on_link RATE COMMAND...: runs it in a private network namespace, limited to RATE each way.
on_link() {
    [[ $1 =~ $RATE_PATTERN ]]
    # Both directions pass through the loopback's one queue, so it gets twice the rate.
    local limit='' namespace=(unshare --net)
    [ "$1" = unlimited ] || limit=$((2 * BASH_REMATCH[2]))${BASH_REMATCH[3]}
    [ "$(id -u)" -eq 0 ] || namespace+=(--map-root-user)
    # shellcheck disable=SC2016 # The inner shell expands these.
    "${namespace[@]}" sh -ec '
        ip link set lo up
        [ -z "$1" ] || tc qdisc add dev lo root tbf rate "$1" burst 1mb latency 100ms
        shift
        exec "$@"
    ' sh "$limit" "${@:2}"
}

# shellcheck disable=SC2034 # The scripts use it.
TWO_RANKS_OVER_TCP=(mpirun --allow-run-as-root --oversubscribe -np 2
    --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo)
