"""File checks that behave the same on every Python version."""

import stat
from pathlib import Path


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but propagate errors such as PermissionError, which Python 3.14 suppresses."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
