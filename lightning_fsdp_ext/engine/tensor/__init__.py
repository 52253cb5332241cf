"""The sharded tensor, which looks whole, and its table of operations."""
