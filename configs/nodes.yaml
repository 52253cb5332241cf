# Use this on several nodes, if the weights, gradients and optimizer state fit in the GPUs of one node. Weights are then
# gathered inside each node, and the nodes exchange gradients once for each optimizer step. See examples/slurm.sh.
trainer:
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      sharding_strategy: HYBRID_SHARD
