"""What runs in a step: the forward hooks, backward, and the choice of units to keep gathered."""
