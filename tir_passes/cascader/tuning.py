"""The constants that tune the search. They affect SRAM, cycles and compile time, but never a network's results."""

import math

# Long networks, such as unrolled loops, for which each scheduled proposal takes seconds
# With more layers, single-row layers are not cascaded and close plans are not measured.
LONG_NETWORK_LAYER_COUNT = 2500
LONG_NETWORK_CYCLE_RATIO = 0.98  # Keep an SRAM limit only if its cycles are below this fraction of the best so far.

# Variants
MAX_STACKED_ROW_COUNT = 4096  # Rows of an output whose writers differ in row size. Liveness is computed for each.
PADDING_BYTE_PENALTY = 0.02  # Cycles that a byte of NHCWB16 padding must save in the fast variant.
LOW_MEMORY_PADDING_BYTE_PENALTY = 0.5  # The same in the variants that trade cycles for SRAM.
MAX_UNPADDED_VARIANTS = 2  # This many of the smallest variants are searched again with no padding at all.
# Each variant spills to DRAM the buffers above the largest size over this divisor.
SPILL_SIZE_DIVISORS = (1, 3, 12, math.inf)

# Constants
# Weights encoded to estimate a layer's size; encoding all of them would dominate compile time.
SAMPLE_WEIGHT_COUNT = 1 << 14
MIN_SHARED_WEIGHT_COUNT = 512  # Weights. Sharing a smaller tensor saves less than reading its scales from flash costs.

# Stripe configurations
# Rows. Powers of two and their triples divide each other, so that adjacent layers stay in step.
STRIPE_HEIGHTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2048, 4096)
MAX_EVALUATED_HEIGHT = 8  # Rows. The cost of taller stripes is nearly linear, and is interpolated.
# OFM channels per streamed slice of weights: whole bricks, in steps of at most 2x.
SLICE_DEPTHS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048)
SLICE_OVERHEAD_CYCLES = 330  # Approximates the fill, drain and start of the kernel of each further slice.
MAX_SLICE_COUNT = 128  # Slices per layer, which bounds the command stream's size.
MAX_STRIPE_COUNT = 1024  # Stripes per layer, for the same reason.

# Command costs
KERNEL_COMMAND_BYTES = 110  # Bytes of register writes of a typical kernel.
DMA_COMMAND_BYTES = 32  # Bytes of register writes and waits of a typical transfer.
MIN_COMMAND_BYTES = 16  # Bytes per kernel, at least, on average: its start command and the registers that change.
MIN_LAYER_SWITCH_BYTES = 24  # Further bytes, at least, on average, for a kernel that follows one of another operator.
STREAM_OVERHEAD_CYCLES = 300  # Cycles to fetch a stream's initial register writes, and to drain its last kernel.

# Policies
# Extra cycles per kernel: its commands take flash, and its fixed cost is the least certain estimate.
KERNEL_PENALTY = 90.0
# Cycles per byte of SRAM. Each gives one policy, from the fastest to the smallest.
SRAM_BYTE_PENALTIES = (0.0, *(2.5**power for power in range(-6, 7)), 1e7)
# Weights of (DMA stall cycles, constants' port cycles), assuming little and much prefetching.
BANDWIDTH_WEIGHTS = ((1.0, 0.05), (0.35, 0.25))
TRANSFER_SIZE_PENALTY = 0.1  # Per cycle of a first transfer, since a smaller one can be prefetched earlier.

# Cascades
MAX_CASCADE_LENGTH = 48  # Layers. The search time grows with the square of this.
MAX_BRANCH_CASCADE_LENGTH = 400  # Layers, between two boundaries that are both
BOTTLENECK_RATIO = 0.7  # below this fraction of the live bytes at the boundaries between them.
FREE_CUT_RATIO = 0.2  # No cascade crosses a boundary whose live bytes are below this fraction of the inputs.
MAX_SINGLE_ROW_CASCADE = 8  # Layers. Single-row layers are cascaded only to keep their tensors in the cache.
FOOTPRINT_SAMPLE_COUNT = 8  # Time samples at the start of a cascade, and again at its end, where its SRAM use peaks.
PARETO_PORT_WEIGHT = 0.1  # Per cycle of the constants' port, when culling cascades: an idle port can prefetch.
# Per cycle of prefetched weights. A later peak may leave no SRAM for them, so both values are searched.
PREFETCH_CREDIT_WEIGHTS = (0.3, 0.7)
BUDGET_CREDIT_WEIGHTS = (0.5, 0.0, 1.0)  # Also searched for a budget. They gain about 1%, for a longer compilation.

# Proposals
LOWER_BOUND_FACTOR = 0.98  # A plan is assumed to take at least this fraction of its estimated cycles.
LIMITS_PER_DOUBLING = 24  # SRAM limits per factor of two. They include the powers of two, which are common budgets.
MIN_SRAM_LIMIT = 256  # Bytes. Below this, limits would differ by less than the alignment.
MAX_USEFUL_SRAM_MARGIN = 1.1  # Factor over the estimate of the most useful SRAM, which ignores fragmentation.
MAX_CYCLE_RATIO = 0.994  # Keep an SRAM limit if its cycles are below this fraction of the best so far,
MIN_SRAM_RATIO = 1.12  # or if it exceeds the last kept limit by this factor, since more SRAM can help the prefetcher.
MAX_CORRECTION_ROUNDS = 6  # Repeats of the minimum-SRAM search with measured peaks; each schedules a plan.
PEAK_TOLERANCE = 1.01  # A peak within this factor of its estimate needs no correction.
# If the smallest plan so far exceeds a proposal's level by this factor, its buffers packed badly: try that proposal.
FRAGMENTATION_MARGIN = 1.05
SLACK_PEAK_RATIO = 0.7  # A second minimum-SRAM proposal keeps cascades below this fraction of the peak where it can,
PEAK_BYTE_PENALTY = 100.0  # by this many cycles per byte above it.
PAGED_PEAK_RATIO = 0.8  # For minimum SRAM, cascades above this fraction of the peak replace rolling buffers by pages,
MIN_PAGING_GAIN = 1.02  # if that lowers the peak by this factor,
MAX_PAGED_KERNELS = 3000  # and the plan has at most this many kernels. The allocator's time grows with the pages.
COMPACT_KERNEL_PENALTY = 1e5  # Cycles per kernel in the search for a flash budget, so that the fewest kernels win.

# Scheduling
MIN_MEMORY_EFFORT_FACTOR = 8  # Multiplies the allocator's effort when minimizing SRAM, where every byte is reported.
MIN_BURST_ALIGNED_BYTES = (
    2048  # Bytes. A feature map of this size starts on a burst boundary, unless SRAM is minimized.
)
LARGE_WEIGHTS_FRACTION = 0.15  # Of the SRAM limit. Larger weights may not fit beside a chain of overlapping tensors.
MIN_TRANSFER_BYTES = 512  # Bytes. A smaller partial transfer does not amortize its overhead.
MAX_LUT_HOIST_STEPS = 24  # A LUT is loaded at most this many steps early, which spans a softmax.
# Fraction of the cycles. Top-down prefetch allocation fragments less, but uses the entire limit.
TOP_DOWN_PENALTY = 0.002

# Plan selection
MIN_ESTIMATE_ERROR = 0.002  # Fraction of the cycles by which even large plans may be misordered.
MAX_REFINEMENT_KERNELS = 2500  # Total kernels of the unlikely proposals that one selection schedules.
ESTIMATE_ERROR_STEPS = 4.0  # Plans with close estimates may be misordered by about the time of this many steps,
MAX_ESTIMATE_ERROR = 0.04  # up to this fraction of their cycles.
MAX_PLAN_ESTIMATE_ERROR = 0.2  # Fraction of the cycles. Caps the error of a plan of very few steps.
MAX_OVERESTIMATE = 1.2  # Factor. The search overlaps fewer of a cascade's initial transfers than a real plan does.
# A proposal's bound can exceed its real cycles by the time of this many average kernels.
SEARCH_ERROR_IN_KERNELS = 50.0
MAX_ALTERNATIVE_PLANS = 6  # Measured where the selected plan exceeds its estimate
MAX_UNREFINED_ERROR = 0.02  # by more than this fraction.
MAX_MEASURED_STEPS = 500  # Total steps of close candidates per selection. Larger plans are estimated accurately.
MAX_LEVEL_EXCESS = 1.06  # A proposal for an SRAM limit this factor above the budget rarely fits it,
MAX_SPECULATIVE_KERNELS = 100  # so it is scheduled only if it has at most this many kernels.
MIN_MEMORY_MARGIN = 1.25  # Within this factor of the minimum estimate, also evaluate the minimum-SRAM plan.
PEAK_LOWER_BOUND_FACTOR = 0.8  # A proposal's real peak is taken to be at least this fraction of the search's estimate.

# Default objectives
# Each strategy minimizes cycles x SRAM^exponent: it gives up that many percent of cycles for one percent of SRAM.
KNEE_EXPONENTS = {"Performance": 0.2, "Size": 4.0}
KNEE_SRAM_OFFSET = 1024  # Bytes added to the SRAM in that product, since a cache can shrink to nothing.
MIN_SPEEDUP = 1.01  # Plans within this factor in cycles count as equally fast.
MIN_REPORTED_SPEEDUP = 1.03  # The summary omits an alternative that gains less than this factor.
BASELINE_CYCLE_FACTOR = 0.97  # `Performance` is estimated at up to this fraction of a conventional schedule's cycles.
MAX_BASELINE_EXCESS = 1.06  # Where all estimates exceed that by this factor, the fastest plan is searched in full.
MAX_MEASURED_EXCESS = 1.03  # The factor by which the encoded streams of a default plan may exceed its cycle limit.
MAX_SIZE_ESTIMATE_EXCESS = (
    1.08  # `Size` schedules points up to this factor over its cycle limit, as estimates err high.
)
MAX_SIZE_ATTEMPTS = 12  # Points that `Size` schedules at most, which bounds its compile time.
MAX_KNEE_ATTEMPTS = 6  # Points scheduled before that search is used instead.
MAX_FALLBACK_SRAM_EXCESS = 1.03  # Factor over the baseline's SRAM that a default takes, if it misses the cycles below,
MIN_FALLBACK_SPEEDUP = 1.15  # and is this factor faster.
BASELINE_PEAK_ERROR = 1.1  # A conventional schedule's minimum SRAM can exceed its estimate by this factor.
BASELINE_MIN_RELAXED_SPEEDUP = 1.03  # A smaller gain at that higher peak is ignored, since the estimate errs low.
BASELINE_BUFFER_FACTOR = 0.6  # Counts this fraction of a conventional schedule's weight buffers, to err low.
BASELINE_MIN_BUFFER_FACTOR = 0.97  # The same for the two slices of weights that it surely holds.
MAX_DEFAULT_SLOWDOWN = 1.75  # Factor over the fastest plan within the baseline's SRAM, in case the baseline errs high.
# Counts this fraction of the cycles that stripes add to a depthwise layer. Other layers hide them by overlapping.
BASELINE_DEPTHWISE_STRIPE_FACTOR = 0.6
BASELINE_MAX_FOLDED_DEPTH = 4  # IFM channels up to which a conventional compiler folds a stride into the channels,
BASELINE_FOLDED_CYCLE_FACTOR = 0.65  # which leaves about this fraction of the convolution's cycles.
BASELINE_WEIGHTLESS_CYCLE_FACTOR = (
    1.1  # Conventional pooling and elementwise kernels take this factor over the optimum.
)
BASELINE_LAYER_OVERHEAD_CYCLES = 200  # Cycles that a conventional schedule adds to a layer that is not striped.
BASELINE_BUFFERING_SPEEDUP = 1.1  # A conventional schedule is assumed to buffer weights only for this factor in cycles.
BASELINE_DOUBLE_BUFFERING_SPEEDUP = 1.5  # For this factor, it surely holds two slices at once.
