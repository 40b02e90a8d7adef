import sys

import jinja2
import pytest

from tvm_npu.deploy.template_cache import TemplateCache


def render_source(source, directory, **options):
    cache = TemplateCache(options)
    cache.directory = str(directory)
    environment = jinja2.Environment(loader=jinja2.DictLoader({"t": source}), bytecode_cache=cache, **options)
    return environment.get_template("t").render()


@pytest.fixture(autouse=True)
def enable_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


def test_changed_source_or_options_are_recompiled(tmp_path):
    assert render_source("a\n", tmp_path) == "a"
    assert len(list(tmp_path.iterdir())) == 1
    assert render_source("b\n", tmp_path) == "b"
    assert render_source("b\n", tmp_path, keep_trailing_newline=True) == "b\n"


def test_unwritable_directory_is_ignored(tmp_path):
    assert render_source("a", tmp_path / "missing") == "a"


def test_nothing_is_written_without_bytecode(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert render_source("a", tmp_path) == "a"
    assert not list(tmp_path.iterdir())
