# Use this when the model does not fit otherwise. Each line trades speed for memory, and none changes the numbers. Add
# low_precision_grads.yaml to halve the gradients too. It stacks on demo.yaml or finetune.yaml.
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/least_memory.yaml
trainer:
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      # Each block keeps only its input, and recomputes the rest in backward.
      activation_checkpointing_policy: auto
      # One unit is gathered at a time, not two.
      forward_prefetch: false
      backward_prefetch: null
      # Shards, gradients and optimizer state leave the GPU. On a CPU it saves nothing.
      cpu_offload: true
      # No rank holds the whole model during a save.
      state_dict_type: sharded
