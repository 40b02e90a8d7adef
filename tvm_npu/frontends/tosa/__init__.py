"""Importer for the integer profile of TOSA 1.x."""
