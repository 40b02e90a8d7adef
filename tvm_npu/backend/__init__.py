"""The pipeline of TVM passes that every entry point runs."""
