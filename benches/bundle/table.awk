# Turns the logs of run.sh into its closing table. It fails if any part did.

function row(work, figure, queued, target, peer) {
    printf "| %s | %s | %s | %s | %s |\n", work, figure, queued, target, peer
}

function verdict(name, target, is_met) {
    return target (is_trial[name] ? ": only a trial" : is_met ? ": met" : ": MISSED")
}

function quotient(times, above, below) {
    return (above in times) && (below in times) ? sprintf("%.2f", times[above] / times[below]) : ""
}

function is_at_most(limit, above, below) {
    return ms[above] <= limit * ms[below]
}

function peer(name, label) {
    return ("torch_" name) in ms ? sprintf("%s %.3f ms", label, ms["torch_" name]) : ""
}

function codec(name, limit, peer_label,    ratio) {
    if (!(name in ms)) return
    ratio = quotient(ms, name, "plain_add")
    row(name, sprintf("%.3f ms, %s times `r += g`", ms[name], ratio), quotient(queued, name, "plain_add"),
        limit ? verdict(name, "At most " limit, is_at_most(limit, name, "plain_add")) : "", peer(name, peer_label))
}

function layer(shape,    ours, half, ratio, target, peers) {
    ours = "linear_" shape
    half = "f16_" shape
    ratio = quotient(ms, half, ours)
    if ((shape in least) && ratio != "")
        target = verdict(ours, "At least " least[shape], is_at_most(1 / least[shape], ours, half))
    peers = peer("int8_" shape, "int8")
    if (peers != "") peers = peers ", " peer(half, "f16")
    row("int8 " shape, sprintf("%.3f ms", ms[ours]) (ratio == "" ? "" : ", " ratio " times as fast as f16"),
        quotient(queued, half, ours),
        target, peers)
}

# `name` has the integer backward pass, and its twin in f16 has Burn's layers.
function training(name,    half, ratio) {
    half = name
    sub(/_int8_/, "_f16_", half)
    ratio = quotient(ms, half, name)
    row(name, sprintf("%.3f ms", ms[name]) (ratio == "" ? "" : ", " ratio " times as fast as f16"), quotient(queued, half, name))
}

BEGIN {
    least["1x8192x8192"] = 1.6
    least["4096x4096x4096"] = 1.2
}
$1 == "device" { card = substr($0, 8) }
$1 == "driver" && match($0, /, [^,]*$/) {
    name = substr($0, 8, RSTART - 8)
    drivers[name] = substr($0, RSTART + 2)
    if (card == "" && backend ~ /^cuda/) card = name
}
$1 == "trial" { trials[FILENAME] = 1 }
$1 == "ms" { ms[$2] = $3; is_trial[$2] = FILENAME in trials }
$1 == "queued_ms" { queued[$2] = $3 }
$1 == "ms" && $2 ~ /^linear_/ { shapes[++shape_count] = substr($2, 8) }
$1 == "ms" && $2 ~ /^(passes|mlp)_int8_[0-9]/ { trainings[++training_count] = $2 }
$1 == "ms" && $2 ~ /^step_/ { steps = steps (steps == "" ? "" : ", ") substr($2, 6) " " $3 }
$1 == "absent:" { absent = $0 }
/^test result:/ { passed += $4; failed += $6 }
/^MNIST from/ { is_whole_set = 1 }
/^test accuracy/ { accuracy = $3 + 0 }
$1 == "replicas" { replicas = $2 }
$1 == "part" && $3 != "passed" { broken = broken " " $2 " " $3 "." }

END {
    printf "\n%s, driver %s, on %s.\n", card == "" ? "Card unknown" : card, (card in drivers) ? drivers[card] : "unknown", backend
    printf "Tests: %d passed, %d failed.%s\n\n", passed, failed, broken == "" ? "" : " Parts:" broken
    row("Work", "Figure", "Ratio if queued", "Target on an H100", "PyTorch")
    print "|---|---|---|---|---|"
    codec("quantize_1bit", 1.25, "compiled")
    codec("quantize_4bit", 1.25)
    codec("unquantize_add_1bit", 0.9)
    codec("unquantize_add_4bit", 0.9)
    codec("scan", 0.5)
    codec("topk_block", 2.5, "`topk`")
    for (i = 1; i <= shape_count; i++) layer(shapes[i])
    for (i = 1; i <= training_count; i++) training(trainings[i])
    if (steps != "") row("Step, ms", steps)
    if (replicas != "") {
        goal = is_whole_set ? 98 : 90
        is_met = accuracy >= goal && replicas == "identical"
        row(is_whole_set ? "MNIST" : "MNIST sample", sprintf("%.2f%%, replicas %s", accuracy, replicas), "",
            "At least " goal "%: " (is_met ? "met" : "MISSED"))
    }
    if (absent != "") print "\nPeers " absent "."
    exit broken != ""
}
