#!/bin/bash
# Two nodes of eight GPUs. Submit it from the repository's root, after `make demo` has made .venv:
#
#   sbatch examples/slurm.sh
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
# Each rank runs Python, NCCL's and gloo's threads, and its loader's workers. SLURM's default is one CPU for all that.
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Two minutes before the limit, all ranks save a checkpoint between two batches, and Lightning requeues the job.
# With ExactResume, the requeued job goes on as if it had never stopped.
#SBATCH --signal=SIGUSR1@120
#SBATCH --requeue

# Without --kill-on-bad-exit, the ranks that outlive a killed one hold their GPUs until the time-out.
# Some versions of srun do not inherit --cpus-per-task from sbatch.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    .venv/bin/python -m examples.train fit --config configs/demo.yaml --config configs/nodes.yaml \
    --trainer.callbacks+=lightning_fsdp_ext.callbacks.ExactResume \
    --trainer.accelerator gpu --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" "$@"
