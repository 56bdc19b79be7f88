"""The rules, with no I/O and no clock: actors, records, trust, halts and the audit."""
