"""The names of the `qnn.*` operators, which `import tvm` registers without importing their definitions.

Saved modules refer to operators by these names, so none may be removed.
"""

_NAMES = """
    absolute add arg_max arg_min auto_scale average_pool2d bitwise_and bitwise_or bitwise_xor cast comparable
    concatenate conv2d cumulative_sum decode_boxes dense depthwise_conv2d dequantize div equal filter_bank
    fixed_layer_norm fixed_logistic fixed_tanh float_abs float_add float_arg_max float_atan2 float_average_pool2d
    float_ceil float_clip float_conv2d float_cos float_dense float_elu float_erf float_exp float_floor float_gelu
    float_gelu_tanh float_hard_swish float_log float_logistic float_max_pool2d float_maximum float_minimum float_mul
    float_neg float_pow float_prelu float_resize_bilinear float_round float_rsqrt float_sin float_softmax float_sqrt
    float_square float_squared_difference float_sub float_sum float_tanh float_transpose_conv2d floor_div floor_mod
    full_table gather gather_nd greater greater_equal interpolated_table inverse_real_fft l2_normalize leading_zeros
    leaky_relu less less_equal log_softmax logical_and logical_not logical_or logical_shift_right logistic
    max_pool2d maximum mean minimum multiply not_equal pad pcan prelu product quantize quantize_to_even quotient
    real_fft reduce_max reduce_min requantize requantize_channels reshape resize_bilinear resize_nearest
    round_to_integer rounded_square_root rsqrt scaled_log scatter select shift_left shift_right slice softmax
    spectral_subtraction spectrum_energy squared_difference subtract sum suppress_overlaps table tanh tile
    top_indices transpose transpose_conv2d update_slice wide_softmax wide_sum wide_table wrapping_multiply
"""
OPERATOR_NAMES = tuple(f"qnn.{name}" for name in _NAMES.split())
