"""The sharded model at work: its parameters, flat buffers and units, and their forward and backward."""
