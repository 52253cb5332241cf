# Use this to fine-tune with little memory, or to get a small file. The model is frozen, though still sharded, and only
# its low-rank adapters have gradients and optimizer state. Frozen weights stay gathered as far as memory is to spare.
#
#   python -m examples.finetune fit --config configs/finetune.yaml --config configs/lora.yaml --data.path book.txt
model:
  lora_rank: 8
  learning_rate: 5.0e-4
trainer:
  strategy:
    init_args:
      gather_budget: auto
