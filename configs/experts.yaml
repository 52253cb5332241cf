# Use this for a mixture of experts. Each rank keeps its own experts, and the tokens travel to them.
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/experts.yaml
trainer:
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      expert_parallel: true
model:
  experts: 16
