#!/usr/bin/env bash
# One node of eight GPUs: vLLM serves the judge on the last two, and the other six train.
#   launch/node.sh RECIPE --out RUN [FLAGS]
# vLLM pins its own torch, so give it its own environment and set VLLM to its program.
# docs/multi-gpu.md lists the other variables.
set -euo pipefail
judge=${JUDGE:-Qwen/Qwen3-VL-8B-Instruct}
port=${JUDGE_PORT:-8000}
judge_gpus=${JUDGE_GPUS:-6,7}
train_gpus=${TRAIN_GPUS:-0,1,2,3,4,5}
count() { tr , '\n' <<<"$1" | wc -l; }

# A request has up to 128 frames. This context holds 128 frames of 720p, or 60 of 1080p.
CUDA_VISIBLE_DEVICES=$judge_gpus "${VLLM:-vllm}" serve "$judge" --host 127.0.0.1 --port "$port" \
  --data-parallel-size "$(count "$judge_gpus")" --max-model-len "${JUDGE_CONTEXT:-131072}" \
  --limit-mm-per-prompt '{"image": 128, "video": 0}' >&2 &
server=$!
trap 'kill $server 2>/dev/null || true' EXIT
until curl --noproxy '*' --max-time 10 --silent --fail -o /dev/null "http://127.0.0.1:$port/health"; do
  kill -0 $server 2>/dev/null || { echo "vLLM has ended: see its error above." >&2; exit 1; }
  sleep 2
done

# After SIGTERM, the trainer finishes saving and collects the judge's answers in flight. By default
# torchrun would kill it after 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}
# RENDEZVOUS is for several nodes: see slurm.sbatch.
read -ra rendezvous <<<"${RENDEZVOUS:---standalone}"
CUDA_VISIBLE_DEVICES=$train_gpus torchrun --nproc-per-node "$(count "$train_gpus")" "${rendezvous[@]}" \
  -m labinstruct train --judge.model "$judge" --judge.base-url "http://127.0.0.1:$port/v1" "$@" &
trainer=$!
# The judge stays up until the trainer has left. URG is Slurm's notice: see slurm.sbatch.
trap 'kill $trainer; wait $trainer || true; exit 143' TERM INT URG
wait $trainer
