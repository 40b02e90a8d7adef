"""Public networks, single operators and edge-case shapes compile and match the reference."""

from dataclasses import replace

import pytest

import tvm_npu
from tests.conformance.behaviours import find_uncovered_behaviours
from tests.conftest import CORPUS
from tests.deploy.firmware import assert_builds_cleanly
from tests.models import assert_outputs_equal
from tir_passes.hardware.registry import ARCHITECTURES
from tvm_npu.backend.pipeline import recompile_graph
from tvm_npu.deploy.qemu import find_missing_packages
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import ProgramRunner, generate_random_inputs
from tvm_npu.verification import verify

FILES = [
    f"{directory}/{path.name}"
    for directory in ("models", "ops", "shapes")
    for path in sorted(CORPUS.glob(f"{directory}/*"))
]
IRREGULAR_FILES = [
    f"odd/{name}.tflite" for name in ("person_detect_bad_qdim", "automl_vww_dynamic_batch", "keyword_svdf_8bit")
]
CONVERSIONS = {"qnn.quantize", "qnn.dequantize"}


@pytest.mark.parametrize("name", FILES + IRREGULAR_FILES)
def test_file_is_exact(corpus, name, tmp_path):
    """Files are assigned to the accelerators round-robin."""
    accelerator = list(ARCHITECTURES)[(FILES + IRREGULAR_FILES).index(name) % len(ARCHITECTURES)]
    built = tvm_npu.build(corpus / name, accelerator)
    result = verify(built, corpus / name, count=20 if built.graph.states else 1)
    assert result.is_exact, str(result)
    assert result.value_count
    assert not find_uncovered_behaviours(built.program), "add a case to tvm_npu/conformance for each"
    if name.startswith("models/") and not find_missing_packages():
        built.export(tmp_path)
        assert_builds_cleanly(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["deeplabv3_mnv2_dm05_513", "fomo_face", "microwakeword_okay_nabu", "selfie_segmenter_256", "str_ww_ref_model"],
)
def test_intermediate_tensors_are_exact(corpus, name):
    """On random input, these networks have near-constant or scalar outputs, which would mask errors."""
    path = corpus / "models" / f"{name}.tflite"
    built = tvm_npu.build(path)
    runs = generate_random_inputs(built.graph.inputs, 20 if built.graph.states else 1, seed=0)
    expected = run_reference(path.read_bytes(), runs, include_intermediates=True)
    named = [x for node in built.graph.nodes for x in node.outputs if x.name in expected[0].tensors]
    intermediates = tuple(named[-2 :: -(len(named) // 6)])
    runner = ProgramRunner(recompile_graph(built.compilation, replace(built.graph, outputs=intermediates)).program)
    for inputs, result in zip(runs, expected, strict=True):
        assert_outputs_equal(runner.run(*inputs), [result.tensors[x.name] for x in intermediates])


@pytest.mark.parametrize(("directory", "min_count"), [("models", 32), ("ops", 21), ("shapes", 22)])
def test_fully_offloaded_file_count(corpus, directory, min_count):
    cpu_ops = {
        path.stem: {node.op.name for node in tvm_npu.partition(path).reasons} - CONVERSIONS
        for path in corpus.glob(f"{directory}/*")
    }
    assert sum(not ops for ops in cpu_ops.values()) >= min_count, {name: ops for name, ops in cpu_ops.items() if ops}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("kws_hybrid", "dynamic-range"),
        ("person_detect_vela", "already compiled"),
        ("resnet_float", "float model"),
        ("squeezenet_scale_1e36", "Tensor '.+' has the scale"),
    ],
)
def test_unsupported_file_is_refused(corpus, name, cause):
    with pytest.raises(tvm_npu.Refusal, match=cause):
        tvm_npu.load(corpus / "odd" / f"{name}.tflite")


def test_audio_preprocessor_is_exact(corpus):
    path = corpus / "odd" / "audio_preprocessor_custom_ops.tflite"
    result = verify(tvm_npu.build(path, "ethos-u55-128"), path, count=2)
    assert result.is_exact, str(result)
