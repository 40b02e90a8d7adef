"""The Ethos-U55 and U65 encoder, built on Vela's Python API."""
