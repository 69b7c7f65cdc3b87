#!/usr/bin/env bash
# Trains the rows of the results in docs/choosing.md, and prints that table. It takes about four
# hours of one core. A run that RESULTS already has is not made again.
set -euo pipefail
shopt -s inherit_errexit
if [[ $# -ne 5 ]]; then
    echo "usage: $0 TEXT FASHION_MNIST_FOLDER MINILM_FOLDER WORDNET_NOUNS RESULTS" >&2
    exit 2
fi
mkdir -p "$5"
text=$(realpath -e "$1") pictures=$(realpath -e "$2") encoder=$(realpath -e "$3") nouns=$(realpath -e "$4")
results=$(realpath -e "$5")
cd "$(dirname "$0")/.."

# train TASK WORKERS SEED FLAG...: prints the loss and the ratio. All workers together have the same
# batch, however many they are.
train() {
    local task=$1 workers=$2 seed=$3 json program=(run --release --example)
    json="$results/$*.json"
    shift 3
    case $task in
    Characters) set -- char_lm --text "$text" --batch-size $((32 / workers)) "$@" ;;
    "Characters, long") set -- char_lm --text "$text" --batch-size $((32 / workers)) --steps 3000 --lr 0.006 "$@" ;;
    Words) set -- char_lm --text "$text" --batch-size $((16 / workers)) --words 2000 --steps 400 "$@" ;;
    Pictures) set -- mnist --data "$pictures" --batch-size $((128 / workers)) --model conv --epochs 2 --lr 0.005 "$@" ;;
    Nouns)
        set -- fine_tune --model "$encoder" --nouns "$nouns" "$@"
        program=(bench --features tokenizers --bench)
        ;;
    esac
    [[ -f $json ]] ||
        cargo --quiet "${program[@]}" "$1" -- "${@:2}" --workers "$workers" --seed "$seed" --json "$json" >&2
    awk -F '[:,]' '/"held_out_loss"/ { loss = $2 } /"compression_ratio"/ { ratio = $2 } END { print loss, ratio }' "$json"
}

# row TASK WORKERS COMPRESSION [sharded|LOCAL_STEPS]
row() {
    local flags=(--compression "$3") mode='' seeds=(2 3 4) runs=''
    case ${4-} in
    sharded) flags+=(--sharded) mode=', sharded' ;;
    ?*) flags+=(--method outer --local-steps "$4") mode=", outer with $4 steps" ;;
    esac
    [[ $1 != Pictures ]] || seeds+=(5 6)
    for seed in "${seeds[@]}"; do
        runs+="$(train "$1" "$2" "$seed" "${flags[@]}") "
        runs+="$(train "$1" 4 "$seed" --compression none)"$'\n'
    done
    awk -v start="| $1 | \`$3\`$mode | $2 |" 'NF {
        losses = losses (NR > 1 ? ", " : "") sprintf("%.3f", $1); loss += $1; ratio = $2; dense += $3
    } END {
        excess = loss == dense ? "" : sprintf("%.1f%% ", 100 * (loss / dense - 1))
        printf "%s %.1f | %s | %s|\n", start, ratio, losses, excess
    }' <<<"$runs"
}

echo '| Task | Compression | Workers | Ratio | Loss for each seed from 2 | Over dense |'
echo '|---|---|---|---|---|---|'
# The default and sharding, which are checked on 16 workers too.
usual() {
    row "$1" 4 none
    row "$1" 4 default
    row "$1" 4 default sharded
    row "$1" 4 signs sharded
    [[ $1 != Words ]] || return 0
    row "$1" 16 default
    row "$1" 16 default sharded
    [[ $1 != Nouns ]] || return 0
    row "$1" 4 scaled3
    row "$1" 4 scaled2
}

usual Characters
row Characters 4 signs
row Characters 16 signs
row Characters 4 lowrank:4
row Characters 16 signs 11
row "Characters, long" 4 none
row "Characters, long" 4 signs 11
row "Characters, long" 4 signs 36
row "Characters, long" 4 signs 50
for task in Words Pictures; do
    usual $task
    [[ $task == Words ]] || row $task 4 4bit
    row $task 4 signs
    row $task 16 signs
    row $task 4 signs 11
    row $task 16 signs 11
done
usual Nouns
row Nouns 4 signs
