"""Detects the planner features that a compilation used, to measure the coverage of the random cases."""

import contextlib
from unittest import mock

import numpy as np

from tir_passes import rewrites
from tir_passes.cascader.plan import Stripe, Transfer
from tir_passes.ir.layers import CpuLayer, Layer, Network

REWRITES = (
    "rewrite_in_place",
    "fold_width_into_channels",
    "split_expansion_depth",
    "rematerialize_skip_connections",
    "split_global_means",
    "split_oversized_layer",
    "eliminate_upsampling",
    "transpose_network",
    "transpose_for_speed",
    "recompute_halos",
    "tile_into_column_strips",
    "separate_concatenated_skips",
    "sink_luts_into_pools",
)


@contextlib.contextmanager
def record_rewrites():
    """Yield a list of (name, buffers before, buffers after) for each rewrite that changes its input."""
    changes = []

    def wrap_rewrite(name, rewrite):
        def call_rewrite(*arguments):
            [subject] = (x for x in arguments if isinstance(x, Layer | Network))
            result = rewrite(*arguments)
            result = result if isinstance(result, Network) else list(result)
            old, new = (subject.layers, result.layers) if isinstance(subject, Network) else ([subject], result)
            if _get_output_buffers(old) != _get_output_buffers(new):
                changes.append((name, set(_get_output_buffers(old)), set(_get_output_buffers(new))))
            return result

        return call_rewrite

    with mock.patch.multiple(rewrites, **{name: wrap_rewrite(name, getattr(rewrites, name)) for name in REWRITES}):
        yield changes


def _get_output_buffers(layers):
    return [view.buffer for layer in layers for view in layer.outputs]


def collect_features(compilation, rewritten, outputs):
    plan, program = compilation.plan, compilation.program
    stripes = [step for step in plan.steps if isinstance(step, Stripe)]
    storages = plan.storage.values()
    is_used = {
        "cascade": any(len(cascade.configs) > 1 for cascade in plan.cascades),
        "stripes of rows": any(len(stripe.rows) < stripe.layer.ofm.shape[0] for stripe in stripes),
        "slices of channels": any(len(stripe.channels) < stripe.layer.ofm.shape[2] for stripe in stripes),
        "rolling buffer": any(storage.slot_count < storage.row_layout.row_count for storage in storages),
        "buffer in two pieces": any(len(storage.segments) > 1 for storage in storages),
        "NHCWB16": any(storage.is_nhcwb16 for storage in storages),
        "cache": program.cache_bytes > 0,
        "staged weights": any(stripe.constants_address for stripe in stripes),
        "weights fetched ahead": _has_weight_prefetch(plan.steps),
        "table": any(stripe.lut_slot is not None for stripe in stripes),
        "upscaling": any(stripe.layer.window.upscale for stripe in stripes),
        "CPU operator": any(isinstance(step, CpuLayer) for step in plan.steps),
        "state": bool(program.states),
        "several inputs": len(program.inputs) > 1,
        "several outputs": len(program.outputs) > 1,
        "varied results": any(len(np.unique(x)) > min(x.size // 4, 16) for x in outputs),
    }
    # A variant that trades cycles for SRAM counts only if the plan uses it.
    planned = set(plan.storage)
    planned = planned.union(*(old for name, old, new in rewritten if name == "rewrite_in_place" and new <= planned))
    used = {name for name, old, new in rewritten if new <= old or (new - old) & planned}
    return {name for name, present in is_used.items() if present} | used


def _has_weight_prefetch(steps):
    """Return whether any weight transfer overlaps the execution of another layer."""
    pending = {}  # Maps the data of each transfer to the layers that have run since it started.
    for step in steps:
        if isinstance(step, Transfer):
            pending.setdefault(step.data, set())
        elif isinstance(step, Stripe):
            if step.constants_address and pending.pop(step.constants.data, set()) - {step.layer}:
                return True
            for layers in pending.values():
                layers.add(step.layer)
    return False
