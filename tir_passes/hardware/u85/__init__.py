"""The Ethos-U85 hardware description."""
