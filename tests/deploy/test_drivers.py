"""The generated C against mocks of each version of Arm's driver."""

from pathlib import Path

import numpy as np
import pytest

from tests.deploy.firmware import link_application, needs_tools, run_firmware, run_gcc
from tests.models import build_model
from tests.samples import SHAPES, make_cpu_fallback_model, make_stateful_model
from tvm_npu.reference import run_reference

pytestmark = needs_tools

MOCK_ARGUMENTS = [
    Path(__file__).with_name("mock_driver.c"),
    "-Wl,--wrap=ethosu_reserve_driver,--wrap=ethosu_invoke_v3",
    "tvmgen_default.c",
    "tvmgen_default_data.c",
]
# Prints the status and the six outputs of two runs of `with_state`, with a reset before the second.
STATE_APPLICATION = """
#include <stdio.h>
#include "tvmgen_default.h"
int main(void) {
  int8_t input[4] = {90, -70, 50, 110}, output[6] = {0};
  for (int run = 0; run < 2; ++run) {
    struct tvmgen_default_inputs inputs = {input};
    printf("%d ", (int)tvmgen_default_run(&inputs, &(struct tvmgen_default_outputs){output}, NULL));
    for (int i = 0; i < 6; ++i) printf("%d ", output[i]);
    tvmgen_default_reset();
  }
}
"""


def run_application(directory, built, source, *flags):
    built.export(directory)
    image = link_application(directory, source, *MOCK_ARGUMENTS, *flags)
    return [int(word) for word in run_firmware(image, built.program.system.architecture).split()]


@pytest.mark.parametrize("flags", ["-DMOCK_CACHE_MASK", "-DMOCK_ARENA_CONFIG=1", "-DETHOSU_MULTI_VARIANT -DETHOSU65"])
def test_stateful_model_matches_reference(tmp_path, flags):
    [reference] = run_reference(make_stateful_model(), [[np.int8([[90, -70, 50, 110]])]])
    expected = [0, *reference.outputs[0].ravel().tolist()] * 2
    assert run_application(tmp_path, build_model(make_stateful_model()), STATE_APPLICATION, *flags.split()) == expected


def test_run_fails_if_driver_has_other_region_config(tmp_path):
    assert (
        run_application(tmp_path, build_model(make_stateful_model()), STATE_APPLICATION, "-DMOCK_ARENA_CONFIG=2")[0]
        == -6
    )


def test_cache_masks_include_dedicated_sram(tmp_path):
    source = """
        #include <stdio.h>
        #include "tvmgen_default.h"
        extern uint8_t mock_flush_mask, mock_invalidate_mask;
        int main(void) {
          struct tvmgen_default_inputs inputs = tvmgen_default_map_inputs(NULL);
          struct tvmgen_default_outputs outputs = tvmgen_default_map_outputs(NULL);
          int status = tvmgen_default_run(&inputs, &outputs, NULL);
          printf("%d %d %d", status, mock_flush_mask, mock_invalidate_mask);
        }
    """
    built = build_model(SHAPES.read_bytes(), "ethos-u65-256")
    assert run_application(tmp_path, built, source, "-DMOCK_CACHE_MASK") == [0, 0b110, 0b110]


@pytest.mark.parametrize(
    "memory_mode, required_value, matching_versions",
    [("Dedicated_Sram", 2, {(0, 16), (1, 0)}), ("Shared_Sram", 0, {(2, 0), (3, 1)})],
)
def test_u65_default_port_follows_driver_version(tmp_path, memory_mode, required_value, matching_versions):
    build_model(make_stateful_model(), "ethos-u65-256", memory_mode=memory_mode).export(tmp_path)
    remedy = f"-DNPU_REGIONCFG_1={required_value}"
    for major, minor in ((0, 16), (1, 0), (1, 99), (2, 0), (3, 1)):
        version = [f"-DETHOSU_DRIVER_VERSION_MAJOR={major}", f"-DETHOSU_DRIVER_VERSION_MINOR={minor}"]
        arguments = [*version, "-Wundef", "-fsyntax-only", "tvmgen_default.c"]
        errors = run_gcc(tmp_path, *arguments)
        assert errors == "" if (major, minor) in matching_versions else remedy in errors
        assert run_gcc(tmp_path, remedy, *arguments) == ""
        assert remedy in run_gcc(tmp_path, f"-DNPU_REGIONCFG_1={2 - required_value}", *arguments)


def test_fast_math_fails_build(tmp_path):
    build_model(make_cpu_fallback_model()).export(tmp_path)
    assert "-fno-fast-math" in run_gcc(tmp_path, "-Ofast", "-fsyntax-only", "tvmgen_default.c")
