"""The Model Library Format archive."""

import json
import tarfile

import numpy as np

import tvm_npu
from tests.deploy.firmware import link_application, needs_tools, run_firmware
from tests.samples import SHAPES
from tvm_npu.reference import run_reference

# Uses the API of TVM 0.18's Ethos-U demo, and the platform hooks of earlier releases.
APPLICATION = """
#include <ethosu_driver.h>
#include <stdio.h>
#include <tvm/runtime/c_runtime_api.h>
#include <tvm/runtime/crt/stack_allocator.h>
#include <tvmgen_default.h>

static tvm_workspace_t stack;
static uint8_t memory[TVMGEN_DEFAULT_PICTURE_SIZE + 64];

tvm_crt_error_t TVMPlatformMemoryAllocate(size_t bytes, DLDevice device, void** block) {
  return StackMemoryManager_Allocate(&stack, bytes, block);
}
TVM_DLL int TVMFuncRegisterGlobal(const char* name, TVMFunctionHandle f, int override) {
  return kTvmErrorFunctionCallNotImplemented;
}

int main(void) {
  struct tvmgen_default_inputs inputs;
  struct tvmgen_default_outputs outputs;
  void* spare;
  DLDevice cpu = {1, 0};
  StackMemoryManager_Init(&stack, memory, sizeof memory);
  if (TVMPlatformMemoryAllocate(TVMGEN_DEFAULT_PICTURE_SIZE, cpu, &spare)) return 1;
  if (!TVMPlatformMemoryAllocate(TVMGEN_DEFAULT_PICTURE_SIZE, cpu, &inputs.picture)) return 2;
  if (StackMemoryManager_Free(&stack, spare)) return 3;
  if (TVMPlatformMemoryAllocate(TVMGEN_DEFAULT_PICTURE_SIZE, cpu, &inputs.picture)) return 4;
  if (TVMPlatformMemoryAllocate(TVMGEN_DEFAULT_SCORES_SIZE, cpu, &outputs.scores)) return 5;

  for (int i = 0; i < TVMGEN_DEFAULT_PICTURE_SIZE; ++i) ((int8_t*)inputs.picture)[i] = i % 23 * 5 - 128;
  struct tvmgen_default_devices devices = {.ethos_u = ethosu_reserve_driver()};
  int status = tvmgen_default_run(&inputs, &outputs, &devices);
  for (int i = 0; i < TVMGEN_DEFAULT_SCORES_SIZE; ++i) printf("%d ", ((int8_t*)outputs.scores)[i]);
  return status;
}
"""


def export_and_extract(built, directory):
    with tarfile.open(built.export(directory, "mlf")[0]) as archive:
        for member in archive:
            (directory / member.name).parent.mkdir(parents=True, exist_ok=True)
            (directory / member.name).write_bytes(archive.extractfile(member).read())
    return json.loads((directory / "metadata.json").read_text())


def assert_application_matches_reference(built, directory):
    """Build and run the microTVM application on the archive of SHAPES that was extracted to `directory`."""
    runtime = [f"runtime/src/runtime/crt/{name}.c" for name in ("memory/stack_allocator", "common/crt_backend_api")]
    flags = ["-std=gnu99", "-Wno-unused-parameter", "-Iruntime/include", "-Icodegen/host/include"]
    image = link_application(directory, APPLICATION, *flags, *runtime, *directory.glob("codegen/host/src/*.c"))
    picture = (np.arange(1024) % 23 * 5 - 128).astype(np.int8).reshape(1, 32, 32, 1)
    [expected] = run_reference(SHAPES.read_bytes(), [[picture]])[0].outputs
    assert run_firmware(image, built.program.system.architecture).split() == [str(score) for score in expected[0]]


@needs_tools
def test_microtvm_application_builds_and_runs(tmp_path):
    built = tvm_npu.build(SHAPES, "ethos-u -accelerator_config=ethos-u55-64, cmsis-nn, c")
    assert built.report["accelerator"] == "ethos-u55-64"
    export_and_extract(built, tmp_path)
    assert_application_matches_reference(built, tmp_path)


def get_json_structure(value):
    """Return the keys and types of `value`, representing each list by its first item."""
    if isinstance(value, dict):
        return {key: get_json_structure(item) for key, item in value.items() if key != "external_dependencies"}
    return [get_json_structure(value[0])] if isinstance(value, list) else type(value)


def test_metadata_matches_microtvm_schema(tmp_path, corpus):
    actual_metadata = export_and_extract(tvm_npu.build(corpus / "models" / "kws_ref_model.tflite"), tmp_path)
    expected_metadata = json.loads((corpus / "relay" / "mlf" / "metadata.json").read_text())
    assert get_json_structure(actual_metadata) == get_json_structure(expected_metadata)
    [actual], [expected] = (
        metadata["modules"]["default"]["memory"]["functions"]["main"]
        for metadata in (actual_metadata, expected_metadata)
    )
    for key in ("inputs", "outputs", "io_size_bytes"):
        assert actual[key] == expected[key]
