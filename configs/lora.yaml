# Use this to fine-tune with little memory, or to get a small file. The base model is frozen and sharded. Only the
# LoRA adapters have gradients and optimizer state.
#
#   python -m examples.finetune fit --config configs/finetune.yaml --config configs/lora.yaml --data.path book.txt
model:
  lora_rank: 8
  learning_rate: 5.0e-4
trainer:
  strategy:
    init_args:
      # Free memory is used to keep frozen weights whole, so that they are not gathered again in every step.
      gather_budget: auto
