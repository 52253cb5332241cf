"""Step time and peak memory beside DDP, FSDP1 and FSDP2. Run it with `make bench`."""
