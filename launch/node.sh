#!/usr/bin/env bash
# One node of eight GPUs: vLLM serves the judge on the last two, and the other six train.
#   launch/node.sh RECIPE --out RUN [FLAGS]
# vLLM pins its own torch, so give it its own environment and set VLLM to its program.
set -euo pipefail
judge=${JUDGE:-Qwen/Qwen3-VL-8B-Instruct}
port=${JUDGE_PORT:-8000}

# A Level 2 video is about 50 frames.
CUDA_VISIBLE_DEVICES=6,7 "${VLLM:-vllm}" serve "$judge" --host 127.0.0.1 --port "$port" \
  --data-parallel-size 2 --max-model-len 65536 --limit-mm-per-prompt '{"image": 64}' >&2 &
server=$!
trap 'kill $server 2>/dev/null || true' EXIT
until curl --silent --fail --output /dev/null "http://127.0.0.1:$port/health"; do
  kill -0 $server 2>/dev/null || { echo "vLLM has ended: see its error above." >&2; exit 1; }
  sleep 2
done

# RENDEZVOUS is for several nodes: see slurm.sbatch.
read -ra rendezvous <<<"${RENDEZVOUS:---standalone}"
CUDA_VISIBLE_DEVICES=0,1,2,3,4,5 torchrun --nproc-per-node 6 "${rendezvous[@]}" \
  -m labinstruct train --judge.model "$judge" --judge.base-url "http://127.0.0.1:$port/v1" "$@" &
trainer=$!
# The judge stays up while the trainer collects the answers in flight.
trap 'kill $trainer; wait $trainer' TERM INT
wait $trainer
