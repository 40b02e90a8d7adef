"""The samples and labels of an evaluation: arrays, or a directory with one subdirectory per class."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from relay_patterns.ir.graph import Graph
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.scalar import Quantize
from relay_patterns.qdq.quantized_type import QuantizedType
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.runtime.executor import check_inputs

_IMAGE_MODES = {1: "L", 3: "RGB"}  # By channel count.
_ARRAY_SUFFIXES = (".npy", ".npz")
_MAX_PIXEL = 255

type ArrayReader = Callable[[Path], Sequence[Array]]  # Returns the arrays of a file, in the order of the inputs.


class Normalization(NamedTuple):
    """real = (pixel - mean) / std, with one value for all channels or one per channel."""

    mean: Sequence[float]
    std: Sequence[float]


@dataclass(frozen=True)
class Dataset:
    sample_count: int
    read_sample: Callable[[int], Sequence[Array]]  # Each array has its input's shape, and its type or a float type.
    labels: Array | None = None
    class_names: Sequence[str] = ()  # Set if the labels are the indices of these names.
    normalization: Normalization | None = None  # Set for images.


def to_input_type(tensor: Tensor, values: Array) -> Array:
    """Quantize real `values` for a quantized input, or round them to a float input's precision."""
    if values.dtype.kind == "f" and tensor.quantization:
        return QuantizedType.from_tensor(tensor).quantize_values(values)
    return values.astype(tensor.dtype) if values.dtype.kind == np.dtype(tensor.dtype).kind == "f" else values


def to_real_values(tensor: Tensor, values: Array) -> Array:
    is_quantized = tensor.quantization and values.dtype.kind != "f"
    return QuantizedType.from_tensor(tensor).dequantize_values(values) if is_quantized else values


def _check_sample(tensors: Sequence[Tensor], arrays: Sequence[Array]) -> list[Array]:
    """Return `arrays` with the batch axis of 1 that a sample may omit. Raise `Refusal` if they do not fit."""
    sample, converted = list(arrays), list(arrays)
    for index, (tensor, array) in enumerate(zip(tensors, arrays, strict=False)):
        sample[index] = np.asarray(array)[None] if (1, *array.shape) == tensor.shape else np.asarray(array)
        converted[index] = to_input_type(tensor, sample[index])
    check_inputs(tensors, converted)
    return sample


def make_array_dataset(tensors: Sequence[Tensor], arrays: Sequence[Array], path: Path) -> Dataset:
    lengths = {array.shape[:1] for array in arrays}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise Refusal(f"All arrays in {path} need a first axis of samples, with the same length of at least 1.")
    try:
        _check_sample(tensors, [array[0] for array in arrays])
    except Refusal as refusal:
        raise Refusal(f"{path}, without its first axis of samples: {refusal}") from refusal
    batches = [array.reshape(len(array), *tensor.shape) for tensor, array in zip(tensors, arrays, strict=True)]
    return Dataset(len(arrays[0]), lambda index: [batch[index, ...] for batch in batches])


def read_directory(
    directory: Path, graph: Graph, read_arrays: ArrayReader, normalization: Normalization | None = None
) -> Dataset:
    """Each image, .npy or .npz file is one sample. Files are in the order of their paths."""
    image_suffixes = {suffix for suffix, format in Image.registered_extensions().items() if format in Image.OPEN}
    image_suffixes -= {".eps", ".ps"}  # Pillow passes these to Ghostscript.
    relative_paths = (path.relative_to(directory) for path in directory.rglob("*", recurse_symlinks=True))
    paths = sorted(
        path
        for path in relative_paths
        if path.suffix.lower() in (*image_suffixes, *_ARRAY_SUFFIXES)
        and not any(part.startswith(".") for part in path.parts)
        and (directory / path).is_file()
    )
    if not paths:
        raise Refusal(f"{directory} holds no image, .npy or .npz file. Put each class in a subdirectory of its own.")
    has_images = any(path.suffix.lower() not in _ARRAY_SUFFIXES for path in paths)
    decoder = _ImageDecoder(graph, normalization) if has_images else None

    def read_sample(index: int) -> Sequence[Array]:
        path = directory / paths[index]
        if decoder and path.suffix.lower() not in _ARRAY_SUFFIXES:
            return [decoder.decode_file(path)]
        arrays = read_arrays(path)
        try:
            return _check_sample(graph.inputs, arrays)
        except Refusal as refusal:
            raise Refusal(f"{path}: {refusal}") from refusal

    read_sample(0)
    return Dataset(
        len(paths), read_sample, *_assign_labels(directory, paths), decoder.normalization if decoder else None
    )


def _assign_labels(directory: Path, paths: Sequence[Path]) -> tuple[Array | None, Sequence[str]]:
    """Subdirectories with decimal names are class indices. Others are numbered in sorted order."""
    unlabelled = [path for path in paths if len(path.parts) == 1]
    if len(unlabelled) == len(paths):
        return None, ()
    if unlabelled:
        raise Refusal(f"{directory / unlabelled[0]} is in no class's subdirectory. Move it into one, or remove it.")
    names = sorted(path.name for path in directory.iterdir() if path.is_dir() and not path.name.startswith("."))
    if all(name.isdecimal() and len(name) < 10 for name in names):
        return np.array([int(path.parts[0]) for path in paths]), ()
    indices = {name: index for index, name in enumerate(names)}
    return np.array([indices[path.parts[0]] for path in paths]), names


class _ImageDecoder:
    def __init__(self, graph: Graph, normalization: Normalization | None) -> None:
        shape = graph.inputs[0].shape if len(graph.inputs) == 1 else ()
        shape = shape[1:] if len(shape) in (3, 4) and shape[0] == 1 else shape
        shape = (*shape, 1) if len(shape) == 2 else shape
        if len(shape) != 3 or not _IMAGE_MODES.keys() & {shape[0], shape[2]}:
            inputs = ", ".join(f"{tensor.name!r} {list(tensor.shape)}" for tensor in graph.inputs)
            raise Refusal(f"The model takes {inputs}, not one image of 1 or 3 channels. Give the samples in an .npz.")
        self._shape, self._is_planar = graph.inputs[0].shape, shape[2] not in _IMAGE_MODES
        self._height, self._width, self._channel_count = (*shape[1:], shape[0]) if self._is_planar else shape
        self.normalization = mean, std = normalization or _get_default_normalization(graph)
        if {len(mean), len(std)} - {1, self._channel_count} or not all(std) or not np.isfinite([*mean, *std]).all():
            raise Refusal(
                f"The mean {list(mean)} and the std {list(std)} do not fit an image of {self._channel_count} "
                "channel(s). Give one finite value, or one per channel, and no std of 0."
            )
        if not graph.inputs[0].quantization and np.dtype(graph.inputs[0].dtype).kind != "f":
            self._dtype = graph.inputs[0].dtype  # The model takes the pixel values themselves.
        else:
            self._dtype = "float32"

    def decode_file(self, path: Path) -> Array:
        try:
            with Image.open(path) as stored:
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I;16"):  # `convert` would saturate 16-bit values instead of scaling them.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert(_IMAGE_MODES[self._channel_count])
                pixels = np.asarray(image.resize((self._width, self._height), Image.Resampling.BILINEAR), np.float64)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise Refusal(f"Cannot read the image {path}: {error}. Replace it, or remove it.") from error
        values = (np.atleast_3d(pixels) - self.normalization.mean) / self.normalization.std
        return np.asarray(values.transpose(2, 0, 1) if self._is_planar else values, self._dtype).reshape(self._shape)


def _get_default_normalization(graph: Graph) -> Normalization:
    """Spread the pixels over the input's quantized range, which calibration on such images produces."""
    [tensor] = graph.inputs
    quantized = (node.outputs[0] for node in graph.nodes if isinstance(node.op, Quantize) and tensor in node.inputs)
    tensor = next(quantized, tensor)
    if not tensor.quantization:
        return Normalization([0], [_MAX_PIXEL if np.dtype(tensor.dtype).kind == "f" else 1])
    quantized_type = QuantizedType.from_tensor(tensor)
    low, high = ((limit - quantized_type.zero_point) * quantized_type.scale for limit in quantized_type.clamp)
    std = _MAX_PIXEL / (high - low)
    return Normalization([-low * std], [std])


def normalize_labels(labels: Array, sample_count: int, prediction_count: int, class_count: int | None) -> Array:
    """Return class indices as [sample, prediction], from indices or one-hot vectors."""
    if labels.shape[:1] != (sample_count,) or labels.dtype.kind not in "iubf":
        raise Refusal(
            f"The labels are {labels.dtype.name}{list(labels.shape)}, for {sample_count:,} samples. "
            "Give a numeric array with a first axis of samples."
        )
    value_count = math.prod(labels.shape[1:])
    if class_count and value_count == prediction_count * class_count:
        return np.asarray(labels.reshape(sample_count, prediction_count, class_count).argmax(-1))
    if value_count != prediction_count:
        raise Refusal(
            f"Each sample has {value_count:,} label value(s), but the model makes {prediction_count:,} prediction(s). "
            "Give one class index or one-hot vector for each."
        )
    is_valid = (labels >= 0) & (labels < (class_count or 1 << 31)) & (np.floor(labels) == labels)
    if not is_valid.all():
        limit = f" to {class_count - 1}" if class_count else ""
        raise Refusal(f"The label {labels[~is_valid][0]} is no class of the model. Give class indices from 0{limit}.")
    return labels.reshape(sample_count, prediction_count).astype(np.int64)
