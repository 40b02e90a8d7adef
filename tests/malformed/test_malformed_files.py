"""A short run of scripts/fuzz_files.py."""

import subprocess
import sys

import pytest

from tests.malformed.harness import SUFFIXES, CompileWorker, generate_malformed_file
from tests.malformed.seeds import collect_seed_models
from tests.samples import CHECKOUT

SCRIPTS = CHECKOUT / "scripts"


@pytest.fixture(scope="module")
def worker():
    with CompileWorker() as started:
        yield started


@pytest.mark.parametrize("format", SUFFIXES)
def test_malformed_file_is_compiled_or_refused(worker, format):
    models = collect_seed_models(format)
    outcomes = [worker.try_compile(format, generate_malformed_file(format, models, seed), seed) for seed in range(60)]
    assert {outcome.kind for outcome in outcomes} == {"compiled", "refused"}, [x for x in outcomes if x.is_fault]


def test_crashed_worker_is_reported_and_restarted(worker):
    worker._process.terminate()
    assert worker.try_compile("tflite", b"x", 0).kind.startswith("crash")
    assert worker.try_compile("tflite", b"x", 0).kind == "refused"


@pytest.mark.parametrize("script", ["fuzz.py", "fuzz_files.py"])
def test_scripts_prefer_local_tests_package(script, tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    subprocess.run([sys.executable, SCRIPTS / script, "--help"], cwd=tmp_path, check=True, capture_output=True)
