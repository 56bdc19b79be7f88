"""What operators do, shared by the Python API, the command and the console."""
