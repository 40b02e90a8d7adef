"""Bit-exact graph simplifications. A rewritten node keeps its result tensors."""

from relay_patterns.simplify.rewriter import GraphRewriter, eliminate_dead_nodes
from relay_patterns.simplify.rules import simplify_graph

__all__ = ["GraphRewriter", "eliminate_dead_nodes", "simplify_graph"]
