"""A model's parameters as flat buffers: their weights, their gradients, where those are stored and how they travel."""
