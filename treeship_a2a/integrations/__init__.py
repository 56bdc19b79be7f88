"""The enforcement points: thin adapters from other programs to the gate."""
