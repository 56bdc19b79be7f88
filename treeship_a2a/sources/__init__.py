"""Halts given outside the ledger: Treeship, Demerzel and plain files."""
