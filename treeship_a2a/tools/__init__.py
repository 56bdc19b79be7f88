"""Guards for the clients of tools."""
