#!/usr/bin/env bash
# Checks the model in docs/cluster.md against exchanges on 2 to 32 make-believe hosts, and prints
# both of its tables. It needs what hosts.sh does, and Open MPI.
set -euo pipefail
[[ $# == 1 ]] || { echo "usage: $0 CHECK_CLUSTER_PROGRAM" >&2; exit 2; }

# The link is slow, so that it and not this machine's few cores takes most of the time.
for ranks in 2 4 8 16 32; do
    echo "ranks $ranks"
    BURST=4kb "$(dirname "$0")/hosts.sh" $ranks 10mbit mpirun --host "$(seq -s, -f host%g $ranks)" \
        --bind-to none -x RAYON_NUM_THREADS=1 "$1" --parameters 1 --measure 4bit 1bit
done | awk -v cores="$(nproc)" '
    function ceil(x) { return x == int(x) ? x : int(x) + 1 }
    function model(codec, ranks, values, megabits, delay, ranks_per_core,    messages, bytes, work) {
        messages = (ranks - 1) * (1 + 2 * ceil(values / ranks / 2 ^ 20))
        bytes = (ranks - 1) / ranks * values / 512 * 2 * block[codec] + 170 * messages
        work = values / 2 ^ 20 * coding[codec] + messages * per_message
        # The payload of a full Ethernet frame.
        return bytes * 8 / (megabits * 1448 / 1514) / 1000 + 3 * delay + ranks_per_core * work
    }
    BEGIN { block["none"] = 2048; block["4bit"] = 264; block["1bit"] = 72 }
    /^ranks/ { ranks = $2; load[ranks] = ranks > cores ? ranks / cores : 1 }
    ranks == 2 && $1 in block { coding[$1] = $3 }
    ranks == 32 && /with a delay of/ { per_message = $NF / ($NF ~ /ms/ ? 1 : 1000) / 31 / load[32] }
    /^measured/ { measured[ranks, $3] = $4 }
    END {
        printf "A message takes %.0f microseconds. 2^20 values take", per_message * 1000
        for (codec in coding) printf " %s ms at %s,", coding[codec], codec
        print "\n\n| Ranks | `4bit`, model | Measured | `1bit`, model | Measured |\n|---|---|---|---|---|"
        for (ranks = 2; ranks <= 32; ranks *= 2)
            printf "| %d | %.0f | %.0f | %.0f | %.0f |\n", ranks,
                model("4bit", ranks, 2 ^ 20, 10, 0, load[ranks]), measured[ranks, "4bit"],
                model("1bit", ranks, 2 ^ 20, 10, 0, load[ranks]), measured[ranks, "1bit"]
        print "\n| Ranks | Link | `none` | `4bit` | `1bit` |\n|---|---|---|---|---|"
        for (ranks = 64; ranks <= 1024; ranks *= 16)
            for (rate = 1000; rate <= 10000; rate *= 10)
                printf "| %d | %d Gbit/s | %.0f | %.0f | %.0f |\n", ranks, rate / 1000,
                    model("none", ranks, 1e8, rate, 0.1, 1), model("4bit", ranks, 1e8, rate, 0.1, 1),
                    model("1bit", ranks, 1e8, rate, 0.1, 1)
    }'
