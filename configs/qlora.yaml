# Use this when even the frozen model is too large. It is held in 4 bits, and those bytes are sharded. It needs:
# pip install ".[qlora]"
#
#   python -m examples.finetune fit --config configs/finetune.yaml --config configs/qlora.yaml --data.path book.txt
model:
  quantise: true
  lora_rank: 8
  learning_rate: 5.0e-4
