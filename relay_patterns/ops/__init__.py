"""The `qnn` operators. One class holds each operator's type inference, TE definition, rules and lowering."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
