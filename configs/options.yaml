# Use this form when the defaults are not what you want: a name takes no arguments, and a class_path does.
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/options.yaml
trainer:
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      # One unit for each module of these classes, given by path or by bare name.
      auto_wrap_policy: [examples.gpt.Block, Embedding]
      # Keeps weights gathered from forward to backward: less traffic than FULL_SHARD, for more memory.
      sharding_strategy: SHARD_GRAD_OP
      backward_prefetch: BACKWARD_POST
      forward_prefetch: true
