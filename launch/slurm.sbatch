#!/usr/bin/env bash
# Two nodes, each with its own judge as in node.sh. From the checkout, with RUN on a shared disk:
#   sbatch launch/slurm.sbatch RECIPE --out RUN [FLAGS]
# After a time-out or a pre-emption, the same command resumes.
#
# Slurm gives its notice to every process, and SIGTERM would end the judge with answers in flight.
# All but node.sh ignore SIGURG, and it then stops the trainer first.
#SBATCH --signal=URG@300
#SBATCH --job-name=labinstruct
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

# One dry run divides the GPUs for all nodes, so that each has as many training processes.
split=$(launch/node.sh --show-gpus "$@")
export $split

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# A node joins once its judge is up, which may be long after another's if it downloads the weights.
export RENDEZVOUS="--nnodes $SLURM_JOB_NUM_NODES --rdzv-backend c10d --rdzv-id $SLURM_JOB_ID \
--rdzv-endpoint $first_node:29500 --rdzv-conf join_timeout=3600,read_timeout=3600"
# Once one node has ended, the others get as long as the notice to save their work.
srun --kill-on-bad-exit=0 --wait=300 launch/node.sh "$@"
