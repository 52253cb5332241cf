"""What the engine knows about devices, torch's private names and other libraries, with every patch and guess."""
