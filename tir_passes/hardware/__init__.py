"""The NPU's hardware description and cost model, shared by compiler and simulator. Imports no TVM."""
