#!/usr/bin/env bash
# Runs the tests and the benchmarks on a GPU, and prints a table. Further arguments go to the
# benchmarks. FEATURES and PROFILE replace what Cargo builds with.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! ${1-} =~ ^(cuda|wgpu)$ ]]; then
    echo "usage: $0 cuda|wgpu [--smoke]" >&2
    exit 2
fi
# Without autotune, Burn's own layers run slower than they can.
build=(--features "${FEATURES:-$1,burn/autotune}" --profile "${PROFILE:-release}")
figures=$(mktemp)
trap 'rm -f "$figures"' EXIT

# Figures help to find a fault too, so failed tests do not stop the rest.
tests=passed
cargo test "${build[@]}" --no-fail-fast --lib --test suite >&2 || tests=FAILED
cargo bench "${build[@]}" --bench codecs --bench linear -- --device "$@" | tee "$figures" >&2

is_trial=0
[[ " $* " != *" --smoke "* ]] || is_trial=1
awk -v tests=$tests -v is_trial=$is_trial '
    function verdict(target, is_met) { return target (is_trial ? ": only a trial" : is_met ? ": met" : ": MISSED") }
    BEGIN { limit["quantize_1bit"] = 2; limit["topk_block"] = 3 }
    $1 == "device" { device = substr($0, 8) }
    $1 == "ratio" { ratio[$2] = $3 }
    $1 == "ms" { ms[$2] = $3 }
    $1 == "ms" && $2 ~ /^linear_/ { shapes[++count] = substr($2, 8) }
    $1 == "over_copy" {
        target = $2 in limit ? verdict("At most " limit[$2], ratio[$2] <= limit[$2]) : ""
        codecs = codecs sprintf("| %s | %s | %s | %s |\n", $2, ratio[$2], $3, target)
    }
    END {
        printf "%s: the tests %s.\n\n", device, tests
        printf "| Codec | Time over `r += g` | Over a copy | Target |\n|---|---|---|---|\n%s\n", codecs
        print "| Layer, ms | Int8 | Int8Weights | Int16 | f32 | f16 | Target |\n|---|---|---|---|---|---|---|"
        for (i = 1; i <= count; i++) {
            s = shapes[i]
            target = ("f16_" s) in ms ? verdict("Int8 ahead of f16", ms["linear_" s] < ms["f16_" s]) : "No f16 here"
            printf "| %s | %s | %s | %s | %s | %s | %s |\n", s, ms["linear_" s], ms["int8_weights_" s],
                ms["int16_" s], ms["f32_" s], ms["f16_" s], target
        }
    }
' "$figures"
[ $tests = passed ]
