#!/usr/bin/env bash
# Two nodes, each with its own judge. With RUN on a shared disk:
#   sbatch launch/slurm.sbatch RECIPE --out RUN [FLAGS]
# After a time-out or a pre-emption, the same command resumes.
#
# Slurm gives its notice to every process, and SIGTERM would end the judge with answers in flight.
# All but the command itself ignore SIGURG, and it then stops the workers first.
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

# gloo uses the interface of the host's name. If the nodes cannot reach each other there, name another:
# export GLOO_SOCKET_IFNAME=ib0

# torch's launcher takes each of its flags from such a variable.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export PET_NNODES=$SLURM_JOB_NUM_NODES PET_RDZV_BACKEND=c10d PET_RDZV_ID=$SLURM_JOB_ID
export PET_RDZV_ENDPOINT=$first_node:${RENDEZVOUS_PORT:-29500}
# A node joins once its judge is up, which may be long after another's if it downloads the weights.
export PET_RDZV_CONF=join_timeout=3600,read_timeout=3600
# Once one node has ended, the others get as long as the notice to save their work.
srun --kill-on-bad-exit=0 --wait=300 labinstruct train "$@"
