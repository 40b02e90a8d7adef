"""Atomic output: a failed or interrupted run leaves existing files intact."""

import contextlib
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from tir_passes.support.errors import Refusal
from tvm_npu.signals import defer_signals


def write_files(
    directory: Path, files: Mapping[str, bytes | str], is_replaceable: Callable[[Path], bool] = lambda _: False
) -> list[Path]:
    """Nothing is replaced until every file is complete. Names are relative to `directory`, and text is UTF-8.

    An existing file is replaced only if it is empty, or if `is_replaceable` recognises it as our earlier output.
    """
    contents = {directory / name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with _lock_directory(directory):
            for target in contents:
                check_replaceable(target, is_replaceable)
            _replace_files(directory, contents)
    except OSError as error:
        raise Refusal(f"Cannot write to {directory}: {error.strerror}. Choose a writable directory.") from error
    return list(contents)


def check_file_stem(name: str) -> None:
    if not name or "\0" in name or Path(f"{name}.x").name != f"{name}.x":
        raise Refusal(f"The name {name!r} cannot be the stem of a file name. Give one without a directory.")


def check_replaceable(target: Path, is_replaceable: Callable[[Path], bool]) -> None:
    if not os.path.lexists(target):
        return
    try:
        if not target.is_file():
            raise Refusal(f"{target} exists and is not a regular file. Move it, or write somewhere else.")
        if target.stat().st_size and not is_replaceable(target):
            raise Refusal(f"{target} is not from tvm-npu, and would be overwritten. Move it, or write somewhere else.")
    except OSError as error:
        raise Refusal(f"Cannot replace {target}: {error.strerror}. Write somewhere else.") from error


def has_mark(path: Path, mark: str) -> bool:
    """Whether the non-empty file `path` contains `mark`. The file may be too large to read into memory."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(mark.encode()) >= 0


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other threads and processes. Unlike a lock file, this leaves nothing behind; Windows lacks it."""
    with contextlib.ExitStack() as release:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY)
            release.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            release.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child may hold the descriptor too.
        yield


def _replace_files(directory: Path, contents: Mapping[Path, bytes]) -> None:
    """Replace all files, or none if an error or a terminating signal occurs."""
    with defer_signals() as handle_signals, tempfile.TemporaryDirectory(prefix=".tvm-npu-", dir=directory) as staging:
        staged = {target: Path(staging, str(number)) for number, target in enumerate(contents)}
        for target, path in staged.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents[target])
        with contextlib.ExitStack() as undo:
            for target, path in staged.items():
                backup = path.with_suffix(".backup")
                undo.callback(_restore_backup, backup, path, target)
                if os.path.lexists(target):
                    target.replace(backup)
                path.replace(target)
            handle_signals()
            undo.pop_all()


def _restore_backup(backup: Path, staged: Path, target: Path) -> None:
    if os.path.lexists(backup):
        backup.replace(target)
    elif not staged.exists():
        target.unlink()


def check_inputs_not_overwritten(sources: Iterable[Path | None], targets: Iterable[Path]) -> None:
    source_paths = {os.path.realpath(source) for source in sources if source}
    for target in targets:
        if os.path.realpath(target) in source_paths:
            raise Refusal(f"The output would overwrite {target}, which this command reads. Choose another name.")
