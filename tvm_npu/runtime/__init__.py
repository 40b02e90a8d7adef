"""The compiled program, and its execution on the host."""
