"""The refusals of budgets that no plan meets. Each gives the least that is possible."""

from tir_passes.cascader.plan import Plan
from tir_passes.memory.live_range import sum_live_bytes
from tir_passes.support.errors import Refusal

_MAX_LISTED_BUFFERS = 5


def refuse_sram(budget: float, smallest: Plan, sram_bytes: int) -> Refusal:
    system = smallest.variant.system
    allocations = [a for a in smallest.allocations if a.address.region == system.sram_region or a.kind == "state"]
    peak_step = int(sum_live_bytes([allocation.live_range for allocation in allocations]).argmax())
    sizes = sorted(((a.live_range.get_live_bytes(peak_step), a.name, a.kind) for a in allocations), reverse=True)
    descriptions = [f"{name} ({kind}, {size:,} bytes)" for size, name, kind in sizes if size]
    remedy = "Raise --sram-budget, or shrink those tensors."
    if system.has_constants_in_sram:
        descriptions.insert(0, f"constants and command streams ({sram_bytes - smallest.sram_bytes:,} bytes)")
        remedy = "Raise --sram-budget, or choose a --memory-mode with the constants outside SRAM."
    omitted_count = len(descriptions) - _MAX_LISTED_BUFFERS
    suffix = f", and {omitted_count} smaller" if omitted_count > 0 else ""
    return Refusal(
        f"The model does not fit in {budget:,} bytes of SRAM. The least possible is {sram_bytes:,} bytes.\n"
        f"At the peak it holds: {', '.join(descriptions[:_MAX_LISTED_BUFFERS])}{suffix}.\n{remedy}"
    )


def refuse_cycles(budget: float, cycles: int, sram_bytes: int, has_sram_budget: bool) -> Refusal:
    return Refusal(
        f"The model does not run in {budget:,} cycles. "
        f"The least possible is an estimated {cycles:,}, in {sram_bytes:,} bytes of SRAM.\n"
        f"Raise --cycle-budget{' or --sram-budget' * has_sram_budget}, or choose a larger accelerator."
    )


def refuse_flash(budget: float, flash_bytes: int, plan: Plan, has_sram_budget: bool) -> Refusal:
    return Refusal(
        f"The model does not fit in {budget:,} bytes of flash. The least possible is {flash_bytes:,} bytes, "
        f"of which {plan.constant_bytes:,} are constants.\n"
        f"Raise --flash-budget{' or --sram-budget' * has_sram_budget}, or use a model with fewer weights."
    )
