"""Bit-exact rewrites of NPU layers.

The cost model decides on some. Those that trade cycles for SRAM yield variants for the search.
"""

from collections.abc import Callable, Iterable, Iterator

from tir_passes.hardware.system import System
from tir_passes.ir.layers import Layer, Network
from tir_passes.rewrites.batch_steps import merge_input_projections
from tir_passes.rewrites.chaining import chain_layers
from tir_passes.rewrites.concatenation import separate_concatenated_skips
from tir_passes.rewrites.extents import split_oversized_layer
from tir_passes.rewrites.external_tiles import tile_external_inputs
from tir_passes.rewrites.fold_channels import fold_width_into_channels
from tir_passes.rewrites.in_place import rewrite_in_place
from tir_passes.rewrites.mutator import replace_layers
from tir_passes.rewrites.recompute import rematerialize_skip_connections
from tir_passes.rewrites.recompute_halos import recompute_halos
from tir_passes.rewrites.reorder import run_short_branches_first
from tir_passes.rewrites.sink_luts import sink_luts_into_pools
from tir_passes.rewrites.split_layers import split_expansion_depth, split_global_means
from tir_passes.rewrites.tiling import tile_into_column_strips
from tir_passes.rewrites.transpose_network import transpose_for_speed, transpose_network
from tir_passes.rewrites.traversal import select_weight_traversals
from tir_passes.rewrites.upsampling import eliminate_upsampling

_REMATERIALIZATION_LIMITS = (1, 16)  # Layers recomputed per skip connection, in a fast and a low-memory variant.
_MAX_SMALL_INPUT_BYTES = 4096  # Up to this size, rolling buffers rather than the inputs bound SRAM from below.


def generate_network_variants(network: Network, system: System) -> tuple[list[Network], Iterator[Network]]:
    """Return the fast variants, and an iterator that builds those that trade cycles for SRAM."""
    network = sink_luts_into_pools(network, system)
    network = eliminate_upsampling(_rewrite_each_layer(network, split_oversized_layer), system)
    base = select_weight_traversals(fold_width_into_channels(network, system), system)
    transposed = transpose_for_speed(base, system)
    fast = [base] if transposed is base else [base, transposed]
    others = _generate_low_memory_variants(network, base, system)
    return [finalize_variant(x, system) for x in fast], (finalize_variant(x, system) for x in others)


def _generate_low_memory_variants(network: Network, base: Network, system: System) -> Iterator[Network]:
    """`base` is `network` after the rewrites that the cost model selects."""
    variants = [base]
    # The inputs and outputs bound SRAM from below, so do not spend cycles on much smaller feature maps.
    min_bytes = (
        max(sum(buffer.nbytes for buffer in buffers) for buffers in (network.arena_inputs, network.outputs)) // 2
    )
    reordered = separate_concatenated_skips(run_short_branches_first(base), min_bytes)
    streamed = split_expansion_depth(split_global_means(transpose_network(reordered), min_bytes), 2 * min_bytes)
    shallow, deep = (
        rematerialize_skip_connections(streamed, min_bytes, max_layers) for max_layers in _REMATERIALIZATION_LIMITS
    )
    tiled = tile_into_column_strips(shallow)
    # A depth split ends the chain of layers that is cut into strips, so also try the network without it.
    if tiled is shallow and (unsplit_tiled := tile_into_column_strips(base)) is not base:
        tiled = unsplit_tiled
    for variant in (streamed, tiled):
        if variant.layers != variants[-1].layers:
            variants.append(variant)
    if len(deep.layers) > len(shallow.layers):
        # A rematerialized feature map may have a copy that only a mean reads.
        variants.append(split_global_means(deep, min_bytes))
    has_small_inputs = sum(buffer.nbytes for buffer in network.arena_inputs) <= _MAX_SMALL_INPUT_BYTES
    if (sliced := recompute_halos(base)).layers != base.layers or has_small_inputs:
        sliced = split_expansion_depth(split_global_means(sliced, min_bytes, has_small_inputs), 2 * min_bytes)
        if len(sliced.layers) > len(streamed.layers):
            variants.append(sliced)
    if (strips := tile_external_inputs(network)) is not network:
        folded = fold_width_into_channels(strips, system)
        variants.append(split_expansion_depth(split_global_means(folded, min_bytes), 2 * min_bytes))
    if (batched := merge_input_projections(base)) is not base:
        variants.append(batched)
    yield from variants[1:]


def finalize_variant(network: Network, system: System) -> Network:
    """Apply the rewrites that must come last."""
    return rewrite_in_place(chain_layers(network, system))


def rewrite_conventionally(network: Network) -> Network:
    """Apply only the rewrites that every compiler has."""
    return rewrite_in_place(_rewrite_each_layer(network, split_oversized_layer))


def _rewrite_each_layer(network: Network, rewrite: Callable[[Layer], Iterable[Layer]]) -> Network:
    return replace_layers(
        network, {layer: list(rewrite(layer)) for layer in network.layers if isinstance(layer, Layer)}
    )
