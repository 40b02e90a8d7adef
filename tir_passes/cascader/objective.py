"""The optimization objective: a strategy and optional budgets."""

from dataclasses import dataclass

from tir_passes.support.errors import Refusal

STRATEGIES = ("Performance", "Size")


@dataclass(frozen=True)
class Objective:
    """With a budget, "Performance" minimizes cycles and "Size" SRAM. Without, each has a rule: see `defaults`."""

    optimise: str = "Performance"
    sram_budget: int | None = None
    cycle_budget: int | None = None
    flash_budget: int | None = None
    minimize_sram: bool = False  # Minimize SRAM at any cost in cycles, whatever the strategy.
    # Caps the rule for no budget, in place of `System.sram_limit`. If no plan fits, the smallest is selected.
    soft_sram_limit: int | None = None

    def __post_init__(self) -> None:
        if self.optimise not in STRATEGIES:
            raise Refusal(f"There is no strategy {self.optimise!r}. Optimise for {' or '.join(STRATEGIES)}.")
        for name, budget in (("SRAM", self.sram_budget), ("cycle", self.cycle_budget), ("flash", self.flash_budget)):
            if budget is not None and budget < 0:
                raise Refusal(f"The {name} budget is {budget}. Give a number that is not negative.")

    @property
    def has_budget(self) -> bool:
        return self.minimize_sram or (self.sram_budget, self.cycle_budget, self.flash_budget) != (None, None, None)
