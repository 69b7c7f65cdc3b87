#!/usr/bin/env bash
# Trains MNIST by a ticket on make-believe hosts, and fails unless every host ends with the same weights.
# It needs what hosts.sh does, and nftables for the NATs.
# shellcheck disable=SC2029,SC2087 # This shell expands the hosts' commands, since the paths are the same there.
set -euo pipefail
usage() {
    cat >&2 <<END
usage: $0 CASE MNIST_PROGRAM [ARGUMENT...]

two        The README's two commands.
quiet      Four hosts.
faults     Four hosts, with 20 kills and cuts from which each returns. FAULTS and SEED set others.
partition  Four hosts are cut in halves, of which one must wait.
port       Three hosts behind NATs, of which only the first has a port open.
relay      Two hosts behind NATs, and the program RELAY, which is an iroh-relay, on a third.
END
    exit 2
}
[[ $# -ge 2 && $1 =~ ^(two|quiet|faults|partition|port|relay)$ ]] || usage
[[ -v CLUSTER ]] || exec "$(dirname "$0")/hosts.sh" 4 "${RATE:-100mbit}" "$0" "$@"
case=$1 mnist=$(printf '%q ' "${@:2}") name=$(basename "$2")
export RAYON_NUM_THREADS=1
trap '[[ $? == 0 ]] || tail -n 30 "$CLUSTER"/*.log >&2' EXIT

await() { until "$@"; do sleep 0.05; done; }
count() { cat "$CLUSTER"/host?.log | grep -ac "$1" || true; }
has_more() { [[ $(count "$1") -gt $2 ]]; }

# start NUMBER ARGUMENT...: a rank on that host, behind its NAT if it has one.
start() {
    local host=host$1
    ssh "$host" "${BEHIND-} $mnist --ticket $DISK/ticket --json $CLUSTER/$host.json ${*:2}" >>"$CLUSTER/$host.log" 2>&1 &
    ranks[$1]=$!
}

# begin HOSTS [ARGUMENT...]: the first leads with those arguments, and the others join with a copy of its ticket.
begin() {
    start 1 --lead "$@" "${shared[@]}"
    await ssh host1 "test -e $DISK/ticket"
    for ((number = 2; number <= $1; number++)); do
        ssh host1 "cat $DISK/ticket" | ssh "host$number" "cat >$DISK/ticket"
        start $number --join "${shared[@]}"
    done
}

# behind_nat NUMBER: gives the host a private network, and makes it that one's router.
behind_nat() {
    ssh "host$1" "bash -e" <<END
mount -t tmpfs tmpfs /run
ip netns add home
ip link add lan type veth peer name eth0 netns home
ip address add 192.168.$1.1/24 dev lan && ip link set lan up
ip -n home address add 192.168.$1.2/24 dev eth0 && ip -n home link set eth0 up && ip -n home link set lo up
ip -n home route add default via 192.168.$1.1
sysctl -q net.ipv4.ip_forward=1
nft -f - <<RULES
table ip nat {
    chain out { type nat hook postrouting priority 100; oifname eth0 masquerade ${NAT_FLAGS-}; }
    chain in { type nat hook prerouting priority -100; ${2-} }
    chain own { type filter hook input priority 0; iifname eth0 drop; }
}
RULES
END
    BEHIND='ip netns exec home'
}

ranks=() shared=() hosts=4
case $case in
two)
    begin $((hosts = 2)) --port 4433
    ;;
quiet)
    begin 4
    ;;
faults)
    shared=(--checkpoint "$DISK/run") RANDOM=${SEED:-1}
    begin 4
    await has_more 'Workers: 4' 0
    for ((fault = 1; fault <= ${FAULTS:-20}; fault++)); do
        sleep "0.$((RANDOM % 10))"
        victim=$((1 + RANDOM % 4)) kind=$((RANDOM % 3)) role=(--join)
        # The first host meets each kind of fault.
        ((fault > 3)) || victim=1 kind=$((3 - fault))
        fewer=$(count 'going on with 3 ranks') all=$(count 'going on with 4 ranks') since=$SECONDS
        [[ $(count '^test accuracy') == 0 ]] || { echo "the run has ended after $fault faults; give it more epochs" >&2 && exit 1; }
        if ((kind == 0)); then
            ip link set "host$victim" down
            await has_more 'going on with 3 ranks' "$fewer"
            echo "cut host$victim: the others went on after $((SECONDS - since)) s"
            ip link set "host$victim" up
        else
            ssh "host$victim" "pkill -KILL --exact $name"
            # Half of those that are killed come back before they are missed.
            ((kind == 1)) || await has_more 'going on with 3 ranks' "$fewer"
            echo "killed host$victim: it starts again after $((SECONDS - since)) s"
            ((victim > 1)) || role=(--lead 4)
            start $victim "${role[@]}" "${shared[@]}"
        fi
        await has_more 'going on with 4 ranks' "$all"
    done
    # No start from a checkpoint or from nothing has followed the first.
    [[ $(count 'Workers: ') == 1 && $(count ^Resuming) == 0 ]]
    ;;
partition)
    shared=(--checkpoint "$DISK/run")
    begin 4
    await has_more '^epoch 1/' 0
    ip link add other type bridge && ip link set other up
    for host in host2 host4; do ip link set $host master other; done
    await has_more 'going on with 2 ranks' 0
    await has_more 'only 2 of the job.s 4 ranks are in reach' 1
    [[ $(count 'going on with') == 1 ]]
    grep -aq 'going on with 2 ranks' "$CLUSTER/host1.log"
    ssh host2 "ls $DISK/run" | grep -E 'step-[0-9]+-[0-9]+-0+-'
    for host in host2 host4; do ip link set $host master switch; done
    ;;
port)
    behind_nat 1 'iifname eth0 udp dport 4433 dnat to 192.168.1.2;'
    # These give each peer another port, so that they cannot reach each other.
    for number in 2 3; do NAT_FLAGS=fully-random behind_nat $number; done
    begin $((hosts = 3)) --address 10.78.0.1:4433
    await has_more 'not direct: it goes through rank 0' 1
    ;;
relay)
    ssh host3 "${RELAY:?it must name an iroh-relay} --dev" >"$CLUSTER/relay.log" 2>&1 &
    for number in 1 2; do behind_nat $number; done
    begin $((hosts = 2)) --relay http://10.78.0.3:3340
    await has_more 'the path from rank' 1
    ;;
esac
for rank in "${ranks[@]}"; do wait "$rank"; done

grep -ah 'the path from rank' "$CLUSTER"/host?.log | sed -n 1,6p
[[ $(grep -l "\"workers\": $hosts" "$CLUSTER"/host?.json | wc -l) == "$hosts" ]]
[[ $(grep -h weights_hash "$CLUSTER"/host?.json | sort -u | wc -l) == 1 ]]
grep -o '"test_accuracy": [0-9.]*' "$CLUSTER/host1.json"
