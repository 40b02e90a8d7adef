"""Finds, reads and merges `.ini` files in Vela's format."""

import configparser
import difflib
import math
import os
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path

from tir_passes.hardware.default_config import MemoryTiming, build_default_sections
from tir_passes.support.errors import Refusal
from tir_passes.support.paths import is_file

type ConfigPaths = str | Path | Sequence[str | Path] | None

DEFAULT_CONFIG = "Arm/vela.ini"
MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_MAX_INI_BYTES = 1 << 20
# The cost model does not use the limits on outstanding transactions, but Vela's and vendors' files set them.
_MEMORY_KEY_SUFFIXES = (*MemoryTiming._fields, "max_reads", "max_writes")
_KEYS = (
    *("inherit", "core_clock", "axi0_port", "axi1_port"),
    *("const_mem_area", "arena_mem_area", "cache_mem_area", "arena_cache_size"),
    *(f"{memory}_{suffix}" for memory in MEMORIES for suffix in _MEMORY_KEY_SUFFIXES),
)
_KEYS_BY_LOWERCASE = {key.lower(): key for key in _KEYS}


def _get_installed_directory() -> Path:
    return Path(str(distribution("ethos-u-vela").locate_file("ethosu/config_files")))


def list_installed_files() -> list[str]:
    """Return the names, such as `Arm/vela.ini`, that `--config` accepts besides paths."""
    return sorted({DEFAULT_CONFIG, *(f"{x.parent.name}/{x.name}" for x in _get_installed_directory().glob("*/*.ini"))})


class ConfigFiles:
    """The sections of all files, merged by key. A later file overrides an earlier one."""

    def __init__(self, config: ConfigPaths, base_sections: Mapping[str, Mapping[str, object]] | None = None) -> None:
        """The files override `base_sections`. Without either, the sections are the built-in ones."""
        config = config or ()
        names = [config] if isinstance(config, str | os.PathLike) else list(config)
        self.description = " + ".join(map(str, names)) or DEFAULT_CONFIG
        # With `allow_no_value`, the continuation lines of a value are unknown keys, which Vela ignores too.
        self.parser = configparser.ConfigParser(
            interpolation=None, inline_comment_prefixes=(";", "#"), allow_no_value=True
        )
        self.parser.read_dict(base_sections or ({} if names else build_default_sections()))
        for name in names:
            try:
                self._merge_file(name)
            except OSError as error:
                raise Refusal(f"Cannot read {name}: {error.strerror}. Check --config and its permissions.") from error

    def _merge_file(self, name: str | Path) -> None:
        path = Path(name)
        # As in Vela, `Vendor/file.ini` names an installed file. A local file of that name takes precedence.
        if len(path.parts) == 2 and not path.anchor and not str(name).startswith(".") and not is_file(path):
            if path == Path(DEFAULT_CONFIG):
                self.parser.read_dict(build_default_sections())
                return
            path = _get_installed_directory() / path
        if not is_file(path):
            raise Refusal(f"There is no configuration file {name}. Check --config, or leave it out for Arm's systems.")
        if path.stat().st_size > _MAX_INI_BYTES:
            raise Refusal(f"{path} is over {_MAX_INI_BYTES} bytes, too large for an .ini file. Check --config.")
        from charset_normalizer import from_bytes  # Deferred, because the default configuration needs no file.

        # Without this, configparser reads an indented key as a continuation of the previous value.
        lines = map(str.strip, str(from_bytes(path.read_bytes()).best()).splitlines())
        try:
            self.parser.read_file(lines, str(path))
        except configparser.Error as error:
            cause = str(error)[:300]
            raise Refusal(f"{path} is not a valid .ini file: {cause}\nCorrect it, or check --config.") from None


class Section:
    """One section with all that it inherits."""

    def __init__(self, files: ConfigFiles, kind: str, name: str, report_problem: Callable[[str], None]) -> None:
        source, parser = files.description, files.parser
        self.where = f"{source} [{kind}.{name}]"
        chain: dict[str, dict[str, str]] = {}
        section: str | None = f"{kind}.{name}"
        while section:
            if section in chain:
                raise Refusal(f"{self.where}: {section} inherits from itself. Remove one `inherit` line.")
            if not parser.has_section(section):
                known = [s.removeprefix(f"{kind}.") for s in parser.sections() if s.startswith(f"{kind}.")]
                flag = "--" + kind.lower().replace("_", "-")
                raise Refusal(
                    f"{source} has no section [{section}]. For {flag} it has: {', '.join(known) or 'none'}.\n"
                    f"Correct the name, or add the --config that defines it ({DEFAULT_CONFIG} for Arm's sections)."
                )
            chain[section] = {key: value or "" for key, value in parser[section].items()}
            _check_keys(f"{source} [{section}]", chain[section], report_problem)
            section = parser[section].get("inherit")
        self.values: Mapping[str, str] = ChainMap(*chain.values())

    def get_choice(self, key: str, choices: tuple[str, ...]) -> str:
        """An absent key selects the first of `choices`."""
        value = self.values.get(key, choices[0])
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
        raise Refusal(f"{self.where}: {key} is {value!r}. Use one of: {', '.join(choices)}.")

    def get_number(self, key: str, default: float, may_be_zero: bool = False) -> float:
        text = self.values.get(key.lower(), str(default))
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (0 < value < math.inf or (may_be_zero and value == 0)):
            raise Refusal(f"{self.where}: {key} is {text!r}. Use a positive number, such as 32 or 0.125.")
        return value


def _check_keys(location: str, values: Mapping[str, str], report_problem: Callable[[str], None]) -> None:
    for key in values:
        if key not in _KEYS_BY_LOWERCASE:
            matches = difflib.get_close_matches(key, _KEYS_BY_LOWERCASE, n=1)
            remedy = f"Change it to {_KEYS_BY_LOWERCASE[matches[0]]}, or remove it" if matches else "Remove it"
            report_problem(f"{location} has the unknown key {key[:100]!r}. {remedy}.")
