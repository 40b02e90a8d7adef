"""Building blocks with which operator lowerings emit NPU layers."""
