"""What users look at: the gradient monitor, its heat map, and the start-up table."""
