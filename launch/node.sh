#!/usr/bin/env bash
# One node of eight GPUs: vLLM serves the judge on as many as the dry run asks for. The rest train.
#   launch/node.sh RECIPE --out RUN [FLAGS]
#   launch/node.sh --show-gpus RECIPE [FLAGS]    # only print how the GPUs would be divided
# vLLM pins its own torch, so give it its own environment and set VLLM to its program.
# docs/multi-gpu.md lists the other variables.
set -euo pipefail
judge=${JUDGE:-Qwen/Qwen3-VL-8B-Instruct}
port=${JUDGE_PORT:-8000}
judge_flags=(--judge.model "$judge" --judge.base-url "http://127.0.0.1:$port/v1")
count() { tr , '\n' <<<"$1" | wc -l; }
split_gpus() { python "$(dirname "$0")/split_gpus.py" "${judge_flags[@]}" "$@"; }

if [[ ${1:-} == --show-gpus ]]; then
  split_gpus "${@:2}"
  exit
fi
split=$(split_gpus "$@")
export $split  # JUDGE_GPUS, TRAIN_GPUS and JUDGE_TENSOR_PARALLEL

# A request has up to 128 frames. This context holds 128 frames of 720p, or 60 of 1080p.
CUDA_VISIBLE_DEVICES=$JUDGE_GPUS "${VLLM:-vllm}" serve "$judge" --host 127.0.0.1 --port "$port" \
  --data-parallel-size $(($(count "$JUDGE_GPUS") / JUDGE_TENSOR_PARALLEL)) \
  --tensor-parallel-size "$JUDGE_TENSOR_PARALLEL" --max-model-len "${JUDGE_CONTEXT:-131072}" \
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
CUDA_VISIBLE_DEVICES=$TRAIN_GPUS torchrun --nproc-per-node "$(count "$TRAIN_GPUS")" "${rendezvous[@]}" \
  -m labinstruct train "${judge_flags[@]}" "$@" &
trainer=$!
# The judge stays up until the trainer has left. URG is Slurm's notice: see slurm.sbatch.
trap 'kill $trainer; wait $trainer || true; exit 143' TERM INT URG
wait $trainer
