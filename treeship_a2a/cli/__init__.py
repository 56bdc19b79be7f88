"""The `treeship-a2a` command."""
