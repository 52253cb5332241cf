"""A small GPT language model, written as for DDP. Run it with `make demo`."""
