"""From a module tree to units with values."""
