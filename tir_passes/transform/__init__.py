"""The passes that emit and rewrite PrimFuncs of serial records."""
