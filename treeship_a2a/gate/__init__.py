"""A fresh view of the halts, one verdict, and one recorder of refusals."""
