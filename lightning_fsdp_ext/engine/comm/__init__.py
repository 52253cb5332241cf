"""What passes between ranks: the mesh, the order of collectives, their transports, and reports of stalls."""
