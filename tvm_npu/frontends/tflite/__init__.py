"""TFLite importer: `file` parses, `reader` traverses the operators, and the other modules convert them."""
