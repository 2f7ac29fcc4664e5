#!/usr/bin/env bash
# Make a paper's table and its two figures on the simulated lab. docs/measurements.md has them.
#
#     examples/paper.sh OUT [LAB]
#
# LAB is the folder of a finished `labinstruct demo`. Without it, a lab is built in OUT/lab.
# The same command resumes stopped work.
set -euo pipefail

out=${1:?"Usage: $0 OUT [LAB]"}
lab=${2:-$out/lab}
seeds=${SEEDS:-0 1 2}
tasks=${TASKS:-40}  # of the 204 test tasks, and as many of dev
rounds=${ROUNDS:-3}

if (($# < 2)); then
    # The demo also trains, and one step is the least that it does.
    labinstruct demo --out "$lab" --train.rounds 1 --train.steps-per-round 1
fi

# Each row is NAME=A1,A2,A3, with one result for each seed.
base="Base=" best_of="Picked=" supervised="Supervised=" rl="RL="

for seed in $seeds; do
    labinstruct eval --model "$lab/base" --data "$lab/data/test" --judge.model sim \
        --limit "$tasks" --seed "$seed" --samples 4 --best-of --second-judge.model sim \
        --out "$out/best-of-$seed"

    common=(--seed "$seed" --eval.seed "$seed" --eval.limit "$tasks" --train.rounds "$rounds"
        --wandb.mode disabled)
    labinstruct train "$lab/recipe.toml" "${common[@]}" --out "$out/sft-$seed" \
        --train.objective sft --train.steps-per-round 8
    labinstruct train "$lab/recipe.toml" "${common[@]}" --out "$out/rl-$seed" \
        --train.objective nft --train.steps-per-round 2 --train.updates-per-step 8 \
        --nft.beta 0.3 --eval.reuse-base "$out/sft-$seed"

    base+="$out/rl-$seed:0,"
    best_of+="$out/best-of-$seed:best-of,"
    supervised+="$out/sft-$seed,"
    rl+="$out/rl-$seed,"
done

rows=("${base%,}" "${best_of%,}" "${supervised%,}" "${rl%,}")
labinstruct report "${rows[@]}" --figures --out "$out/paper"
labinstruct leaderboard "${rows[@]}" --overall-only --format latex >"$out/paper/table.tex"
labinstruct leaderboard "${rows[@]}" --overall-only --format markdown | tee "$out/paper/table.md"
