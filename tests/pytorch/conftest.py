"""These tests need the extra `executorch`. scripts/test_pytorch.sh installs it and runs them."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("executorch") else ["test_*.py"]
