"""Lightning's side. It has no offsets and no collectives of its own."""
