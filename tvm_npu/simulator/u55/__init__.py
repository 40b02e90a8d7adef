"""The Ethos-U55 and U65 command stream decoder."""
