"""Fine-tunes a Hugging Face language model on a text file, in full or with LoRA. See docs/fine-tuning.md."""
