"""The shortcuts for unrolled loops, with their thresholds lowered so that a small model takes them."""

import gc

import tvm_ffi

import tvm_npu
from relay_patterns.partition import patterns
from tests.models import assert_exact, build_model
from tests.relay_patterns.ops.test_lstm import make_lstm_model
from tir_passes.cascader import dataflow
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import MICRO


def test_matching_distinct_calls_gives_same_module(monkeypatch):
    graph = import_tflite(make_lstm_model(steps=6))
    expected = tvm_npu.partition(graph).module()
    monkeypatch.setattr(patterns, "_MAX_FUSED_NODES", 7)
    assert tvm_ffi.structural_equal(tvm_npu.partition(graph).module(), expected)


def test_reduced_search_is_exact_and_within_budget(monkeypatch):
    model = make_lstm_model(steps=8)
    expected = build_model(model, sram_budget="16KiB").report
    monkeypatch.setattr(dataflow, "LONG_NETWORK_LAYER_COUNT", 10)
    actual = assert_exact(model, runs=3, engine=MICRO, cpu=False, sram_budget="16KiB").report
    assert actual["sram_bytes"] <= 16 * 1024
    assert actual["cycles"] <= 1.15 * expected["cycles"]  # The reduced search cascades no time steps.


def test_build_restores_collection_threshold():
    expected = gc.get_threshold()
    build_model(make_lstm_model(steps=1))
    assert gc.get_threshold() == expected
