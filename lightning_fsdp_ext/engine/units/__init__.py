"""What is gathered or being reduced for each unit. Reads and writes of sharded tensors consult this."""
