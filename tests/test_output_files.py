"""Output replaces only earlier output of the same model name, and as a whole."""

import json
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

import tvm_npu
from tests.models import build_model
from tests.samples import make_stateful_model, save_model
from tvm_npu.cli.main import main
from tvm_npu.deploy import FORMATS
from tvm_npu.deploy.ownership import GENERATED_MARKER


@pytest.fixture(scope="module")
def builds():
    return [build_model(make_stateful_model(), accelerator) for accelerator in ("ethos-u55-32", "ethos-u55-256")]


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_refused(directory, action, message="not from tvm-npu"):
    before = read_files(directory)
    with pytest.raises(tvm_npu.Refusal, match=message):
        action()
    assert read_files(directory) == before


@pytest.mark.parametrize("output_format", FORMATS)
def test_every_exported_file_replaces_only_earlier_output(tmp_path, builds, output_format):
    builds[0].export(tmp_path, output_format)
    paths = builds[1].export(tmp_path, output_format)
    assert json.loads((tmp_path / "report.json").read_text()) == builds[1].report
    for path in [*paths, tmp_path / "default.report.json"]:
        path.write_text("a user's file")
        assert_refused(tmp_path, lambda: builds[0].export(tmp_path, output_format))
        path.unlink()


def test_the_source_of_a_loaded_module_is_not_overwritten(tmp_path):
    built = tvm_npu.build(tvm_npu.load(save_model(tmp_path, make_stateful_model())))
    assert_refused(tmp_path, lambda: built.export(tmp_path, "tflite", "model"))


def test_similar_archives_are_not_overwritten(tmp_path, builds):
    vela_keys = ["cmd_data", "weight_data", "weight_region", "scratch_shape", "scratch_region", "scratch_size"]
    np.savez(tmp_path / "default.npz", **dict.fromkeys(vela_keys, 0))
    assert_refused(tmp_path, lambda: builds[0].export(tmp_path, "raw"))
    with tarfile.open(tmp_path / "default.tar", "w") as archive:
        archive.add(builds[0].export(tmp_path)[0])
    assert_refused(tmp_path, lambda: builds[0].export(tmp_path, "mlf"))


def test_a_file_of_another_model_name_is_not_overwritten(tmp_path, builds):
    (tmp_path / "tvmgen_kws_data.c").write_text(f'/* {GENERATED_MARKER} */\n#include "tvmgen_kws_data.h"\n')
    assert_refused(tmp_path, lambda: builds[0].export(tmp_path, name="kws"), "belongs to the model 'kws_data'")
    builds[0].export(tmp_path, name="kws_data")  # This removes its code file of release 0.1.
    builds[0].export(tmp_path, name="kws")
    assert_refused(tmp_path, lambda: builds[0].export(tmp_path, name="KWS"), "differs only in case")


def test_models_in_one_directory_keep_their_reports(tmp_path, builds):
    for name, built in zip("ab", builds, strict=True):
        built.export(tmp_path, name=name)
    assert [json.loads((tmp_path / f"{name}.report.json").read_text()) for name in "ab"] == [x.report for x in builds]


def test_a_page_replaces_only_a_page(tmp_path, builds):
    page, view = tmp_path / "page.html", builds[0].explain().summary
    builds[1].explain().summary.save(page)
    view.save(page)
    assert "ethos-u55-32" in page.read_text()
    model = save_model(tmp_path, make_stateful_model())
    assert_refused(tmp_path, lambda: view.save(model))


def test_run_replaces_only_earlier_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = str(save_model(tmp_path, make_stateful_model()))
    np.savez("in.npz", np.ones((1, 4), np.int8))
    np.savez("sequence.npz", np.ones((3, 1, 4), np.int8))
    save_model(tmp_path, make_stateful_model(), "other.tflite")
    before = read_files(tmp_path)
    for target in ("sequence.npz", "other.tflite"):
        assert main(["run", model, "--inputs", "in.npz", "--outputs", target]) == 2
    assert read_files(tmp_path) == before
    np.savez("out.npz", np.zeros((1, 6), np.int8))  # as release 0.1 wrote it, without a mark
    assert main(["run", model, "--inputs", "in.npz", "--outputs", "out.npz"]) == 0
    assert main(["run", model, "--inputs", "sequence.npz", "--sequence", "--outputs", "out.npz"]) == 0
    assert np.load("out.npz")["arr_0"].shape == (3, 1, 6)


def test_concurrent_exports_leave_the_files_of_one_model(tmp_path, builds, monkeypatch):
    builds[1].export(tmp_path)
    expected, replace, futures = read_files(tmp_path), Path.replace, []

    def start_second_export(source, target):
        """Midway through the first export, give a second one the time to finish, if nothing blocks it."""
        if target.name == "report.json" and threading.current_thread() is threading.main_thread():
            futures.append(executor.submit(builds[1].export, tmp_path))
            wait(futures, timeout=0.5)
        replace(source, target)

    monkeypatch.setattr(Path, "replace", start_second_export)
    with ThreadPoolExecutor(1) as executor:
        builds[0].export(tmp_path)
    assert futures[0].result()
    assert read_files(tmp_path) == expected
