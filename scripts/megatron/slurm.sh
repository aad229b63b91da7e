#!/usr/bin/env bash
#SBATCH --job-name=tuned-kernels
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# From a folder on shared storage:  sbatch slurm.sh pretrain_gpt.py [Megatron's flags]
set -euo pipefail
if [ $# -eq 0 ]; then
    echo "usage: sbatch slurm.sh SCRIPT [Megatron's flags]" >&2
    exit 2
fi
first_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export CUDA_DEVICE_MAX_CONNECTIONS=1
# Thousands of ranks that compile into one shared folder wait for each other.
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-/tmp/triton-$(id -u)}"

exec srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" \
    "$@" \
    --use-tuned-kernels \
    --tuned-kernels-table "$PWD/tuned-kernels/table.json" \
    --tuned-kernels-report "$PWD/tuned-kernels/reports/$SLURM_JOB_ID"
