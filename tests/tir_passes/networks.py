from tests.fuzz.operators import RandomNetworkBuilder


def make_window(size, stride=1):
    return (size, size), (stride, stride), (1, 1), "SAME"


def build_bottleneck_model(image_size, block_count, channels=16):
    """Build a stem and residual expand/depthwise/project blocks, as in MobileNetV2."""
    model = RandomNetworkBuilder(0)
    x = model.add_conv(model.add_input((1, image_size, image_size, 3)), channels, make_window(3, 2))
    for _ in range(block_count):
        expanded = model.add_conv(model.add_conv(x, 4 * channels), 4 * channels, make_window(3), depthwise=True)
        x = model.add_binary("ADD", x, model.add_conv(expanded, channels))
    return model.serialize_model(x)
