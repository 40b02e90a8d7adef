"""The Ethos-U55 and U65 hardware description."""
