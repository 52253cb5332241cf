# Use this when the model does not fit otherwise. Each option saves memory, and none changes the results. Add it after
# demo.yaml or finetune.yaml. To halve the memory of the gradients too, add low_precision_grads.yaml.
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/least_memory.yaml
trainer:
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      # Each block keeps only its input, and recomputes the rest in backward.
      activation_checkpointing_policy: auto
      # Without prefetching, a rank holds the whole weights of one unit at a time instead of two.
      forward_prefetch: false
      backward_prefetch: null
      # Weights, gradients and optimizer state are stored in host memory. This saves nothing on CPU ranks.
      cpu_offload: true
      # No rank holds the whole model during a save.
      state_dict_type: sharded
