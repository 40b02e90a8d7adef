"""The output formats. Each is a function from a build and a name to the content of each file."""

import json
import pkgutil
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from tir_passes.support.errors import Refusal
from tvm_npu.deploy.ownership import check_name_case, is_exported_file
from tvm_npu.support.files import check_file_stem, write_files

if TYPE_CHECKING:
    from tvm_npu.backend.build import Build
    from tvm_npu.backend.stored_build import StoredBuild
    from tvm_npu.deploy.tflite_build import TfliteBuild

FORMATS = {  # Imported lazily. The first is the default.
    "c": "tvm_npu.deploy.c:generate_files",
    "mlf": "tvm_npu.deploy.mlf:generate_files",
    "tflite": "tvm_npu.deploy.tflite:generate_files",
    "raw": "tvm_npu.deploy.raw:generate_files",
}
DEFAULT_FORMAT = next(iter(FORMATS))
_C_FORMATS = ("c", "mlf")
_MAX_IDENTIFIER_LENGTH = 64


def get_report_file_name(name: str) -> str:
    """The copy of report.json that the export of another model into the same directory does not replace."""
    return f"{name}.report.json"


def to_identifier(name: str) -> str:
    """Return the part of the C symbols and C file names that stands for the model `name`."""
    identifier = re.sub(r"[^A-Za-z0-9_]", lambda match: "_" if match[0].isascii() else f"u{ord(match[0]):04x}", name)
    if len(identifier) <= _MAX_IDENTIFIER_LENGTH:
        return identifier
    suffix = f"_{zlib.crc32(identifier.encode()):08x}"
    return identifier[: _MAX_IDENTIFIER_LENGTH - len(suffix)] + suffix


def check_self_test_format(format: str, has_self_test: bool) -> None:
    if has_self_test and format not in _C_FORMATS:
        raise Refusal(f"A self-test is C code, which the {format} format cannot hold. Use {' or '.join(_C_FORMATS)}.")


def export_model(
    built: Build | StoredBuild, directory: Path, format: str, name: str, has_self_test: bool = False
) -> list[Path]:
    from tvm_npu.backend.build import Build
    from tvm_npu.backend.stored_build import check_exportable

    if format not in FORMATS:
        raise Refusal(f"There is no output format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    check_file_stem(name)
    check_self_test_format(format, has_self_test)
    check_exportable(built.program)
    built.options.memory.check_output_format(format)
    if format != "tflite":
        return write_model(built, directory, format, name, has_self_test)
    from tvm_npu.deploy.tflite_build import convert_build

    return write_model(convert_build(Build(built.compilation)), directory, format, name)


def write_model(
    built: Build | StoredBuild | TfliteBuild, directory: Path, format: str, name: str, has_self_test: bool = False
) -> list[Path]:
    """`built` is a `TfliteBuild` for the tflite format, and only for that."""
    identifier = to_identifier(name)
    files = pkgutil.resolve_name(FORMATS[format])(
        built, identifier, **({"has_self_test": True} if has_self_test else {})
    )
    if format == "c":
        check_name_case(directory, identifier)
        _check_identifier_owner(directory, name)
    else:
        files = {name + file.removeprefix(identifier): data for file, data in files.items()}
    files["report.json"] = json.dumps(built.report, indent=2) + "\n"
    report_copy = {get_report_file_name(name): files["report.json"]}
    write_files(directory, files | report_copy, lambda path: is_exported_file(path, identifier))
    if format == "c":
        from tvm_npu.deploy.c import find_obsolete_files

        for path in find_obsolete_files(directory, identifier):
            path.unlink(missing_ok=True)
    return [directory / file for file in files]


def _check_identifier_owner(directory: Path, name: str) -> None:
    """Names such as `kws-1` and `kws.1` have the same C files. The report of each export records its name."""
    identifier, suffix = to_identifier(name), get_report_file_name("")
    for path in directory.glob(f"*{suffix}"):
        other = path.name.removesuffix(suffix)
        if other != name and to_identifier(other) == identifier and (directory / f"tvmgen_{identifier}.h").exists():
            raise Refusal(
                f"The names {name!r} and {other!r} both become {identifier!r} in C, so one would overwrite the other "
                f"in {directory}. Choose another --name or --output-dir."
            )
