"""The memory planner: byte-level live ranges, and allocation that minimizes the peak address."""
