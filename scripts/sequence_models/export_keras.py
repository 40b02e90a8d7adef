"""Export sequence models with random weights through Keras and TFLite's converter.

    python scripts/sequence_models/export_keras.py MODELS_DIR [NAME...]

This needs TensorFlow. A name with the suffix `_int16` has 16-bit activations.
"""

import argparse
import functools
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python.optimize import calibrator
from tensorflow.lite.tools import flatbuffer_utils

CALIBRATION_SAMPLE_COUNT = 32
TOKENS_SHAPE, STEPS_SHAPE = (8, 16), (4, 8)  # The input of an encoder variant, and of a recurrent one.


class Embedding(layers.Layer):
    """Prepends a class token, and adds a position embedding."""

    def build(self, shape):
        self.class_token = self.add_weight((1, 1, shape[2]), "random_normal")
        self.positions = self.add_weight((1, shape[1] + 1, shape[2]), "random_normal")

    def call(self, x):
        return ops.concatenate([ops.tile(self.class_token, (ops.shape(x)[0], 1, 1)), x], axis=1) + self.positions


def apply_encoder_block(
    x, head_count=2, mlp_ratio=2, is_pre_norm=True, norm=layers.LayerNormalization, activation="gelu", **mask
):
    width = x.shape[-1]
    attention = layers.MultiHeadAttention(head_count, width // head_count)
    expansion, projection = layers.Dense(mlp_ratio * width, activation), layers.Dense(width)
    for branch in (lambda y: attention(y, y, **mask), lambda y: projection(expansion(y))):
        x = x + branch(norm()(x)) if is_pre_norm else norm()(x + branch(x))
    return x


def apply_vit(image):
    x = Embedding()(layers.Reshape((-1, 64))(layers.Conv2D(64, 8, strides=8)(image)))
    for _ in range(2):
        x = apply_encoder_block(x, head_count=4)
    return layers.Dense(10)(layers.LayerNormalization()(x)[:, 0])


def apply_keyword_transformer(features):
    x = Embedding()(layers.Dense(64)(features))
    for _ in range(2):
        x = apply_encoder_block(x, head_count=1, mlp_ratio=4, is_pre_norm=False)
    return layers.Dense(12, "softmax")(x[:, 0])


def apply_masked_attention(x, is_visible):
    query, key, value = (layers.Dense(x.shape[-1])(x) for _ in range(3))
    scores = ops.matmul(query, ops.transpose(key, (0, 2, 1))) * x.shape[-1] ** -0.5
    return ops.matmul(ops.softmax(ops.where(is_visible, scores, -20.0)), value)


def apply_padded_attention(x):
    """Mask the tokens whose first feature is below -1."""
    return apply_masked_attention(x, ops.expand_dims(x[:, :, 0] >= -1.0, 1))


MODELS = {
    "vit": ((48, 48, 3), apply_vit),
    "kwt": ((49, 40), apply_keyword_transformer),
    "gru": ((25, 10), lambda x: layers.Dense(12, "softmax")(layers.GRU(64)(x))),
    "pre_norm": (TOKENS_SHAPE, apply_encoder_block),
    "post_norm": (TOKENS_SHAPE, functools.partial(apply_encoder_block, is_pre_norm=False)),
    "rms_norm": (TOKENS_SHAPE, lambda x: apply_encoder_block(layers.Dense(16)(x), norm=layers.RMSNormalization)),
    "group_norm": ((6, 6, 8), lambda x: layers.GroupNormalization(2)(layers.Conv2D(8, 3)(x))),
    "tanh_gelu": (TOKENS_SHAPE, lambda x: layers.Dense(8)(ops.gelu(layers.Dense(32)(x), approximate=True))),
    "mean_pooling": (TOKENS_SHAPE, lambda x: layers.Dense(4)(layers.GlobalAveragePooling1D()(layers.Dense(16)(x)))),
    "causal_mask": (TOKENS_SHAPE, functools.partial(apply_encoder_block, use_causal_mask=True)),
    "finite_causal_mask": (TOKENS_SHAPE, lambda x: apply_masked_attention(x, np.tri(8, dtype=bool))),
    "finite_padding_mask": (TOKENS_SHAPE, apply_padded_attention),
    "gru_unrolled": (STEPS_SHAPE, lambda x: layers.GRU(16, unroll=True)(x)),
    "gru_two_layers": (STEPS_SHAPE, lambda x: layers.GRU(16)(layers.GRU(16, return_sequences=True)(x))),
    "gru_bidirectional": (STEPS_SHAPE, lambda x: layers.Bidirectional(layers.GRU(16, return_sequences=True))(x)),
    "lstm": (STEPS_SHAPE, lambda x: layers.LSTM(16)(x)),
    "lstm_unrolled": (STEPS_SHAPE, lambda x: layers.LSTM(16, unroll=True)(x)),
    "lstm_two_layers": (STEPS_SHAPE, lambda x: layers.LSTM(16)(layers.LSTM(16, return_sequences=True)(x))),
    "lstm_bidirectional": (STEPS_SHAPE, lambda x: layers.Bidirectional(layers.LSTM(16, return_sequences=True))(x)),
    "rnn": (STEPS_SHAPE, lambda x: layers.SimpleRNN(16)(x)),
}
INT16_MODELS = ("pre_norm", "rms_norm", "gru_unrolled")


class LoopCalibrator(calibrator.Calibrator):
    """Makes the results of each WHILE outputs during calibration.

    From TensorFlow 2.14 on, the calibrator crashes on an unused one, which every Keras RNN without `unroll` has.
    """

    def __init__(self, model_content, *options):
        model = flatbuffer_utils.convert_bytearray_to_object(model_content)
        main = model.subgraphs[0]
        loops = [op for op in main.operators if isinstance(op.builtinOptions, schema.WhileOptionsT)]
        self.outputs = main.outputs
        main.outputs = list(dict.fromkeys([*main.outputs, *(index for op in loops for index in op.outputs)]))
        super().__init__(bytes(flatbuffer_utils.convert_object_to_bytearray(model)), *options)

    def calibrate(self, dataset):
        model = flatbuffer_utils.convert_bytearray_to_object(super().calibrate(dataset))
        model.subgraphs[0].outputs = self.outputs
        return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def export_model(name: str) -> bytes:
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    shape, apply_model = MODELS[name.removesuffix("_int16")]
    x = keras.Input(shape, batch_size=1)
    model = keras.Model(x, apply_model(x))
    for weight in model.weights:  # The converter would remove untrained gains of 1 and biases of 0.
        if np.ptp(weight.numpy()) == 0:
            weight.assign_add(rng.normal(0, 0.1, weight.shape).astype(np.float32))
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (
        [rng.standard_normal((1, *shape), np.float32)] for _ in range(CALIBRATION_SAMPLE_COUNT)
    )
    operator_sets = tf.lite.OpsSet
    converter.target_spec.supported_ops = (  # The converter has no int16 SQUARE, which every normalization needs.
        [operator_sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8, operator_sets.TFLITE_BUILTINS]
        if name.endswith("_int16")
        else [operator_sets.TFLITE_BUILTINS_INT8]
    )
    with mock.patch.object(calibrator, "Calibrator", LoopCalibrator):
        return converter.convert()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS, *(f"{name}_int16" for name in INT16_MODELS)])
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        (arguments.output_directory / f"{name}.tflite").write_bytes(export_model(name))


if __name__ == "__main__":
    main()
