"""One monitor of the sources, one decision, and one recorder of refusals."""
