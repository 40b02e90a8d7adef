"""The Ethos-U85 command stream decoder, limits and arithmetic."""
