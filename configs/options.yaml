# This shows how to set the strategy's options: give its class_path and init_args in place of its name.
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/options.yaml
trainer:
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      # The weights of each module of these classes are gathered together. Give a class by its import path or its name.
      auto_wrap_policy: [examples.gpt.Block, Embedding]
      # Weights stay gathered from forward to backward. That needs less traffic than FULL_SHARD, and more memory.
      sharding_strategy: SHARD_GRAD_OP
      backward_prefetch: BACKWARD_POST
      forward_prefetch: true
