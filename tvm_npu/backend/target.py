"""Parses the spellings of a target that the command line and the Python API accept."""

import re

from relay_patterns.target import TAG_PREFIX
from tir_passes.hardware.names import DEFAULT_ACCELERATOR
from tir_passes.support.errors import Refusal

# The generated C is the same for every CPU, so these options describe the user's C compiler and cannot change a build.
_CPU_OPTIONS = ("mcpu", "march", "mattr", "mtriple", "mfloat_abi", "keys")
_TARGET_OPTIONS = {"ethos-u": ("accelerator_config", "keys")} | dict.fromkeys(("cmsis-nn", "c", "llvm"), _CPU_OPTIONS)


def parse_accelerator_name(target: object) -> str:
    """Parse a name, a TVM tag or Target, or Relay's `ethos-u -accelerator_config=ethos-u55-128, c`."""
    text = str(getattr(target, "attrs", {}).get("model", target)).strip()
    if not re.match(r"ethos-u(\s|,|$)", text):
        return text.removeprefix(TAG_PREFIX)
    accelerators = set()
    for part in re.split(rf"\s*,\s*(?=(?:{'|'.join(_TARGET_OPTIONS)})(?:\s|,|$))", text.rstrip(", ")):
        kind, *words = re.sub(r"(\s--?[\w-]+)(?:\s*=\s*|\s+(?=[^\s-]))", r"\1=", part).split()
        if kind not in _TARGET_OPTIONS:
            raise Refusal(f"The target {text!r} has an unknown part. Use only: {', '.join(_TARGET_OPTIONS)}.")
        for word in words:
            option, _, value = word.partition("=")
            key = option.lstrip("-").replace("-", "_")
            if key not in _TARGET_OPTIONS[kind] or not value:
                raise Refusal(
                    f"The target {text!r} has the unsupported option {word!r}. {kind} takes only "
                    f"{', '.join(f'-{known}=VALUE' for known in _TARGET_OPTIONS[kind])}. "
                    "Remove it, or use a keyword of `build` or a flag of `tvm-npu`."
                )
            if key == "accelerator_config":
                accelerators.add(value)
    if len(accelerators) > 1:
        raise Refusal(f"The target {text!r} names {len(accelerators)} accelerators. Name one.")
    return accelerators.pop() if accelerators else DEFAULT_ACCELERATOR
