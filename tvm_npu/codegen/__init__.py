"""Code generation from TIR records: Vela API objects, command streams and encoded weights."""
