"""The Ethos-U85 encoder. Vela's Python API has none, so this one writes the registers itself."""
