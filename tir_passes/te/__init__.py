"""The TE definition of a layer's access pattern."""
