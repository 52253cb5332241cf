#!/bin/bash
# Two nodes of eight GPUs. Submit it from the repository's root, after `make demo` has made .venv:
#
#   sbatch examples/slurm.sh
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
# Two minutes before the limit, all ranks save a checkpoint between two batches, and Lightning requeues the job.
# With ExactResume, the requeued job goes on as if it had never stopped.
#SBATCH --signal=SIGUSR1@120
#SBATCH --requeue

srun .venv/bin/python -m examples.train fit --config configs/demo.yaml --config configs/nodes.yaml \
    --trainer.callbacks+=lightning_fsdp_ext.callbacks.ExactResume \
    --trainer.accelerator gpu --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" "$@"
