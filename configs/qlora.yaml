# Use this when even the frozen model is too large. Its weights are quantised to 4 bits and then sharded. This needs:
# pip install ".[qlora]"
#
#   python -m examples.finetune fit --config configs/finetune.yaml --config configs/qlora.yaml --data.path book.txt
model:
  quantise: true
  lora_rank: 8
  learning_rate: 5.0e-4
