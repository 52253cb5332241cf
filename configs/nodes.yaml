# Use this on several nodes, when the model's state fits in one. Weights are gathered within a node, and the nodes
# exchange gradients once per optimizer step. See examples/slurm.sh.
trainer:
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      sharding_strategy: HYBRID_SHARD
