"""From a module tree to units that have their values."""
