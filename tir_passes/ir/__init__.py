"""Layers, buffer views and serial records."""
