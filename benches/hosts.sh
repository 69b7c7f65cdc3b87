#!/usr/bin/env bash
# Runs a command beside a make-believe cluster, in namespaces of its own. Needs Linux, root and iproute2.
#
# The hosts are host1, host2 and so on. Each has its own processes, shared memory and link of RATE,
# and a folder $DISK that no other sees. `ssh HOST COMMAND` reaches one, as MPI's launchers expect.
# `lose HOST` kills one with all that it holds, and `silence HOST` cuts its cable.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ $# -lt 3 || ! $1 =~ ^[1-9][0-9]?$ ]]; then
    echo "usage: $0 HOSTS RATE COMMAND...   RATE is such as 100mbit" >&2
    exit 2
fi
if [[ $$ != 1 ]]; then
    CLUSTER=$(mktemp -d)
    trap 'rm -rf "$CLUSTER"' EXIT
    # When the first process of this namespace ends, so do all the hosts.
    CLUSTER=$CLUSTER unshare --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi
count=$1 rate=$2 subnet=10.78.0
shift 2
export DISK=$CLUSTER/disk PATH=$CLUSTER/bin:$PATH
mkdir "$DISK" "$CLUSTER/bin"

cat >"$CLUSTER/bin/ssh" <<'END'
#!/usr/bin/env bash
while [[ $1 == -* ]]; do
    [[ $1 == -o ]] && shift
    shift
done
[[ -e $CLUSTER/$1 ]] || { echo "ssh: cannot reach $1" >&2; exit 255; }
TMPDIR=$DISK exec nsenter --target "$(<"$CLUSTER/$1")" --net --uts --ipc --mount --pid --wd="$PWD" setsid -fw bash -c "${*:2}"
END
cat >"$CLUSTER/bin/silence" <<'END'
#!/usr/bin/env bash
ip link set "$1" down && rm "$CLUSTER/$1"
END
cat >"$CLUSTER/bin/lose" <<'END'
#!/usr/bin/env bash
kill -KILL "$(<"$CLUSTER/$1")" && rm "$CLUSTER/$1"
END
chmod +x "$CLUSTER"/bin/*

ip link set lo up
# Without an address of its own, it takes that of a cable, and changes it when that host is lost.
ip link add switch address 02:00:00:00:00:fe type bridge
ip address add "$subnet.254/24" dev switch
ip link set switch up
{
    echo "127.0.0.1 localhost"
    echo "$subnet.254 $(hostname)"
    for ((number = 1; number <= count; number++)); do echo "$subnet.$number host$number"; done
} >"$CLUSTER/names"
mount --bind "$CLUSTER/names" /etc/hosts

for ((number = 1; number <= count; number++)); do
    host=host$number
    # shellcheck disable=SC2016 # The host's shell expands these.
    unshare --net --uts --ipc --mount --pid --fork --mount-proc bash -ec '
        hostname "$1"
        mount -t tmpfs tmpfs "$DISK"
        mount -t tmpfs tmpfs /dev/shm
        touch "$CLUSTER/$1"
        sleep infinity & wait' bash "$host" 2>/dev/null &
    until [[ -e $CLUSTER/$host ]]; do sleep 0.01; done
    first=$(pgrep --parent $!)
    disown
    echo "$first" >"$CLUSTER/$host"
    ip link add "$host" type veth peer name eth0 netns "$first"
    ip link set "$host" master switch up
    ssh "$host" "ip link set lo up; ip address add $subnet.$number/24 dev eth0; ip link set eth0 up
        tc qdisc add dev eth0 root tbf rate $rate burst ${BURST:-128kb} limit 16mb"
done

# A host cannot reach into another, so the launcher starts every daemon itself.
export OMPI_MCA_plm_rsh_no_tree_spawn=1 PRTE_MCA_plm_ssh_no_tree_spawn=1
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
"$@"
