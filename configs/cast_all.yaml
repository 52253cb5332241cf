# Use this to get the speed and memory use of Lightning's FSDPStrategy, if you do not need DDP's exact numbers. It
# computes with every weight in bf16, including embeddings, norms and experts. Master weights and gradients stay in
# fp32. Add it after demo.yaml or finetune.yaml. It is slow on a CPU without bf16 instructions.
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/cast_all.yaml
trainer:
  precision: bf16-mixed
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      mixed_precision:
        cast_all: true
