"""End-to-end TOSA tests: public networks, `verify` and refusals."""

import sys

import numpy as np
import pytest

import tvm_npu
from tests.frontends.tosa.models import TosaModelBuilder, assert_exact
from tests.frontends.tosa.test_operators import add_softmax
from tests.samples import CHECKOUT
from tvm_npu import Refusal
from tvm_npu.frontends.tosa.operation import CONVERTERS
from tvm_npu.frontends.tosa.reader import import_tosa
from tvm_npu.verification import verify

TFLITE_EQUIVALENTS = {
    **{
        f"tosa/{name}.tosa": f"tosa/{name}.tflite"
        for name in ("ad01_int8", "kws_ref_model_logits", "vww_96_int8_logits")
    },
    "tosa/pretrainedResnet_quant_logits.tosa": "tosa/pretrainedResnet_quant_logits.tflite",
    "tosa/kws_ref_model_softmax.tosa": "models/kws_ref_model.tflite",
    "odd/ad01_dynamic_batch.tosa": "tosa/ad01_int8.tflite",
}


@pytest.mark.parametrize("name", TFLITE_EQUIVALENTS)
def test_public_network_is_exact_and_matches_tflite_cost(corpus, name):
    built, tflite_built = (tvm_npu.build(corpus / path, "ethos-u55-128") for path in (name, TFLITE_EQUIVALENTS[name]))
    result = verify(built, corpus / name, count=2)
    assert result.is_exact and result.reference == "TOSA's reference model"
    assert (built.report["npu_regions"], built.report["cpu_ops"]) == (1, [])
    for metric in ("sram_bytes", "cycles"):
        assert built.report[metric] == pytest.approx(tflite_built.report[metric], rel=0.05)


def build_classifier(factor=0.5, axis=1):
    m = TosaModelBuilder()
    return m.serialize_model(add_softmax(m, m.add_rescale(m.add_input((4, 10)), factor), axis))


def test_verify_detects_logit_mismatch(tmp_path):
    for name, data in {
        "a": build_classifier(),
        "b": build_classifier(0.6),
        "columns": build_classifier(axis=0),
    }.items():
        (tmp_path / name).write_bytes(data)
    built = tvm_npu.build(tmp_path / "a")
    result = verify(built, tmp_path / "a", count=1)
    assert result.is_exact and result.logit_count == 40
    assert not verify(built, tmp_path / "b", count=1).is_exact
    assert verify(tvm_npu.build(tmp_path / "columns"), tmp_path / "columns", count=1).is_exact


@pytest.mark.parametrize(("minor", "is_draft"), [(0, False), (1, True)])
def test_dynamic_batch_defaults_to_one(minor, is_draft):
    m = TosaModelBuilder(targetMinor=minor, targetDraft=is_draft)
    built = assert_exact(m.serialize_model(m.add_rescale(m.add_reshape(m.add_input((-1, 4, 3)), -1, 12), 0.5)))
    assert built.graph.outputs[0].shape == (1, 12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda m: m.add_op("CUSTOM", [m.add_input((4,))], "name", "domain", []),
            "not supported: CUSTOM.*integer profile",
        ),
        (lambda m: m.add_op("ABS", [m.add_input((4,), "float16")]), "FP16.*Quantize"),
        (lambda m: m.add_op("ABS", [m.add_input((1, -1), "int32")], shape=(1, -1)), "fixed sizes"),
        (lambda m: m.add_op("ABS", [m.add_input((1 << 15, 1 << 15), "int32")]), "the limit is"),
        (lambda m: m.add_op("ABS", [m.add_input((4,), "int32")], shape=(5,)), r"ABS.*declares int32\[5\]"),
        (lambda m: m.add_op("MUL", [m.add_input((4,), "int32")]), "MUL.*invalid operands"),
        (lambda m: m.add_op("MUL", [x := m.add_input((4,), "int32"), x, m.add_input((1,))]), "at run time.*constant"),
    ],
)
def test_refusal_names_cause(build, message):
    m = TosaModelBuilder()
    with pytest.raises(Refusal, match=message):
        import_tosa(m.serialize_model(build(m)))


def test_unsupported_version_is_refused():
    data = bytearray(build_classifier())
    root = int.from_bytes(data[:4], "little")

    def locate_first_field(table):
        vtable = table - int.from_bytes(data[table : table + 4], "little", signed=True)
        return table + int.from_bytes(data[vtable + 4 : vtable + 6], "little")

    pointer = locate_first_field(root)
    data[locate_first_field(pointer + int.from_bytes(data[pointer : pointer + 4], "little"))] = 0
    with pytest.raises(Refusal, match=r"TOSA 0\.1.*Export the model as TOSA 1"):
        import_tosa(bytes(data))


def test_missing_extra_is_reported(monkeypatch):
    data = build_classifier()
    monkeypatch.setitem(sys.modules, "tosa_tools", None)
    with pytest.raises(Refusal, match=r'pip install "tvm-npu\[tosa\]"'):
        import_tosa(data)


def test_malformed_files_are_refused_without_output(capfd):
    data, rng = build_classifier(), np.random.default_rng(0)
    for length in (9, 60, len(data) // 2):
        with pytest.raises(Refusal, match="again"):
            import_tosa(data[:length])
    refusal_count = 0
    for _ in range(12):
        malformed = np.frombuffer(data, np.uint8).copy()
        malformed[rng.integers(8, len(data), 4)] = rng.integers(0, 256, 4)
        try:
            import_tosa(malformed.tobytes())
        except Refusal:
            refusal_count += 1
    assert refusal_count and capfd.readouterr() == ("", "")


def test_docs_list_every_operator():
    page = (CHECKOUT / "docs" / "tosa.md").read_text(encoding="utf-8")
    assert [code for code in CONVERTERS if f"`{code}`" not in page] == []
