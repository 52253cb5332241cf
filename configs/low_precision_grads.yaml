# Use this when memory is short even under bf16-mixed. Gradients are rounded to bf16, which halves their size. Master
# weights and optimizer state stay in fp32. It is slow on a CPU without bf16 instructions.
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/low_precision_grads.yaml
trainer:
  precision: bf16-mixed
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      mixed_precision:
        param_dtype: bf16
        keep_low_precision_grads: true
