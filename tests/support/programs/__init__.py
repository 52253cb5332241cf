"""Random programs that are valid under DDP: drawn from a seed, compared with DDP in float64, and shrunk on failure."""
