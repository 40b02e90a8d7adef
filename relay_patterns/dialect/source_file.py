"""Stores the .tflite file of an imported module in its attributes, for the .tflite output format."""

import numpy as np
import tvm
import tvm_ffi

_FILE, _HASH = "tflite_file", "tflite_import_hash"


def attach_source_file(mod: tvm.IRModule, data: bytes) -> tvm.IRModule:
    return mod.with_attrs({_FILE: tvm.runtime.tensor(np.frombuffer(data, np.uint8)), _HASH: _hash_main(mod)})


def read_source_file(mod: tvm.IRModule) -> bytes | None:
    """Return the attached file, unless a pass has changed `main` so that the file no longer describes it."""
    if _FILE not in mod.attrs or len(mod.functions) != 1 or mod.attrs[_HASH] != _hash_main(mod):
        return None
    return bytes(mod.attrs[_FILE].numpy().tobytes())


def _hash_main(mod: tvm.IRModule) -> str:
    [function] = mod.functions.values()
    return f"{tvm_ffi.structural_hash(function):x}"
