"""The cascader: selects cascades, stripe heights, block configurations and weight buffering."""
