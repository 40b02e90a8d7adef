"""Importer for Relay modules saved by TVM 0.8 to 0.19."""
