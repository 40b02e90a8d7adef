"""File and process utilities."""
