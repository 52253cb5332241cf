# Use this for stock FSDP's speed and memory, where DDP's exact numbers do not matter. Embeddings, norms and experts are
# gathered and computed in bf16 too. Master weights, sums and gradients stay in fp32. It stacks on demo.yaml or
# finetune.yaml. A CPU without bf16 instructions runs this slowly.
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/cast_all.yaml
trainer:
  precision: bf16-mixed
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      mixed_precision:
        cast_all: true
