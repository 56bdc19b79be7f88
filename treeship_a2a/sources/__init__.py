"""Where halts come from. Each source has one `poll()`."""
