"""Lowers a partitioned graph to layers, and eliminates the copies between them."""

from relay_patterns.legalize.lower_graph import LoweredGraph, lower_graph

__all__ = ["LoweredGraph", "lower_graph"]
