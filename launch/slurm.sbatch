#!/usr/bin/env bash
# Two nodes, each with its own judge as in node.sh. From the checkout, with RUN on a shared disk:
#   sbatch launch/slurm.sbatch RECIPE --out RUN [FLAGS]
# After a time-out or a pre-emption, the same command resumes.
#SBATCH --job-name=labinstruct
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@300
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export RENDEZVOUS="--nnodes $SLURM_JOB_NUM_NODES --rdzv-backend c10d --rdzv-id $SLURM_JOB_ID --rdzv-endpoint $first_node:29500"
srun --kill-on-bad-exit launch/node.sh "$@"
