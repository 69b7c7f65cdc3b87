#!/usr/bin/env bash
# Starts an MPI job, and starts it again on the hosts that answer until its ranks say that it has ended.
set -uo pipefail

usage() {
    cat >&2 <<END
usage: $0 HOST[:RANKS],... [MPIRUN_OPTION...] -- PROGRAM [ARGUMENT...]

PROGRAM calls run_mpi, and resumes from its checkpoint. Every host must answer to ssh.
The status is 0 when the job has finished, 75 when a signal has stopped it, and 1 otherwise.

STARTS    The most starts of the job. The default is 5.
POLL      Seconds between two looks at the hosts. The default is 10.
GRACE     Seconds that mpirun gets to exit, after the last rank has, and that Open MPI 4 gives a rank
          to save. The default is 30.
END
    exit 2
}

entry='[^-:,[:space:]][^:,[:space:]]*(:[1-9][0-9]*)?' number='[1-9][0-9]*'
[[ ${1-} =~ ^$entry(,$entry)*$ ]] || usage
[[ "${STARTS:=5} ${POLL:=10} ${GRACE:=30}" =~ ^$number\ $number\ $number$ ]] || usage
IFS=, read -ra entries <<<"$1"
shift
options=()
while [[ ${1---} != -- ]]; do
    options+=("$1")
    shift
done
[[ $# -ge 2 ]] || usage
shift

say() { echo "keep-running: $*" >&2; }
on() { timeout 20 ssh -o BatchMode=yes "${1%:*}" "$2" </dev/null 2>/dev/null; }

# The state of each rank on the hosts that answer. One that died without a word is "gone".
states() {
    for entry in "${answering[@]}"; do
        # shellcheck disable=SC2016 # The host's shell expands these.
        on "$entry" "cd $record"'-$(hostname) && for file in *; do
            read -r state <"$file"
            [ "$state" = running ] && ! kill -0 "${file##*.}" && state=gone
            echo "$state"
        done'
    done
}

# Starts each rank out of the launcher's reach, which would kill it before it has saved. The rank gets
# SIGHUP instead, from a watcher whose pipe closes with this shell. Open MPI 4 ends a rank soon after its
# daemon has gone, so the daemon is told to wait.
# shellcheck disable=SC2016 # The host's shell expands these.
shield='BURN_COMPRESS_RECORD+=-$(hostname)
    setsid "$@" & rank=$!
    exec 9> >(exec setsid sh -c "read -r done || kill -HUP $rank" >/dev/null 2>&1)
    mkdir -p "$BURN_COMPRESS_RECORD"; echo running >"$BURN_COMPRESS_RECORD/launched.$rank"
    trap "kill -HUP $rank" TERM; trap "kill -USR1 $rank" USR1
    while wait $rank; status=$?; kill -0 $rank 2>/dev/null; do :; done; echo >&9; exit $status'
export OMPI_MCA_odls_base_sigkill_timeout=$GRACE

launcher='' is_stopping=''
trap 'is_stopping=yes; [[ -z $launcher ]] || kill -USR1 "$launcher"' TERM USR1
trap '[[ -z $launcher ]] || kill "$launcher"; exit 1' INT

for ((start = 1; start <= STARTS; start++)); do
    answering=() ranks=0
    for entry in "${entries[@]}"; do
        [[ $entry == *:* ]] || entry+=:1
        if on "$entry" true; then
            answering+=("$entry") ranks=$((ranks + ${entry##*:}))
        else
            say "${entry%:*} does not answer"
        fi
    done
    [[ $ranks -gt 0 && -z $is_stopping ]] || break
    hosts=$(IFS=, && echo "${answering[*]}") record=/tmp/burn-compress-$$-$RANDOM$RANDOM
    say "start $start, on $hosts"
    mpirun --host "$hosts" -np $ranks "${options[@]}" \
        env "BURN_COMPRESS_RECORD=$record" bash -c "$shield" rank "$@" &
    launcher=$!

    # Ranks can outlive mpirun while they save, and mpirun can outlive them for ever.
    has_started='' ended_at=''
    while true; do
        sleep "$POLL" &
        wait $!
        kill -0 $launcher 2>/dev/null && is_up=yes || is_up=''
        all=$(states)
        has_started+=${all:+yes}
        if grep -qx running <<<"$all"; then
            ended_at=''
        elif [[ -z $is_up ]]; then
            break
        elif [[ -n $has_started ]] && ((SECONDS - ${ended_at:=$SECONDS} >= GRACE)); then
            # With its ssh clients, of which one may wait for a silent host.
            pkill -KILL -P $launcher
            kill -KILL $launcher
            break
        fi
    done
    wait $launcher 2>/dev/null
    launcher=''
    for entry in "${answering[@]}"; do on "$entry" "rm -rf $record-*"; done

    grep -qx finished <<<"$all" && exit 0
    grep -qx stopped <<<"$all" && exit 75
    say "the job is $(grep -m1 ^broken <<<"$all" || echo 'broken, and no rank has said why')"
done
[[ -z $is_stopping ]] || exit 75
say "giving up"
exit 1
