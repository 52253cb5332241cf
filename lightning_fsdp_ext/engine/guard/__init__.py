"""What notices trouble: failures, stalls, other threads, other people's collectives, and broken rules."""
