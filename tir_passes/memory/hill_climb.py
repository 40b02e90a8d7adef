"""A hill-climbing search over the order in which buffers are allocated."""

import heapq
import random
from collections.abc import Sequence

from tir_passes.support.integer_math import round_up

# Effort is the number of conflicts examined. One million take about 0.1 s.
_MAX_STALL_EFFORT = 60_000  # Stop after this much effort without an improvement.
_MAX_EFFORT = 300_000
_MAX_SCORE_REGRESSION = 1.0  # The largest relative score increase that a move may randomly be accepted with.

# For each buffer, (other, low, high): its offset minus the other's must not be in the open interval (low, high).
Conflicts = list[list[tuple[int, int, int]]]


class HillClimbAllocator:
    """Allocates buffers first-fit in rank order, and searches for ranks that minimize the peak address."""

    def __init__(
        self,
        sizes: Sequence[int],
        conflicts: Conflicts,
        order: Sequence[int],
        target_bytes: int,
        alignments: Sequence[int],
    ) -> None:
        self.alignments = alignments
        self.sizes, self.conflicts, self.target_bytes = sizes, conflicts, target_bytes
        self.rank: list[float] = [0.0] * len(order)
        self.offsets = [0] * len(order)
        self.predecessor = [-1] * len(order)  # The conflicting buffer that determines each offset.
        self.excess: dict[int, int] = {}  # Squared bytes above `target_bytes`, by buffer.
        self.effort = 0
        self._allocate_all(order)

    @property
    def peak_bytes(self) -> int:
        return max(offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))

    def get_conflict_chain(self, index: int) -> list[int]:
        """Return buffer `index` and its transitive predecessors."""
        chain = [index]
        while self.predecessor[chain[-1]] >= 0:
            chain.append(self.predecessor[chain[-1]])
        return chain

    def optimize_order(self, effort_factor: int) -> None:
        rng = random.Random(0)
        score = sum(self.excess.values())
        best = max(self.excess.values(), default=0), score, list(self.rank)
        effort_deadline = self.effort + effort_factor * _MAX_STALL_EFFORT
        while self.excess and self.effort < min(effort_deadline, effort_factor * _MAX_EFFORT):
            index, rank = self._sample_move(rng)
            old_rank, self.rank[index] = self.rank[index], rank
            undo_log = self._update_offsets(index)
            new_score = sum(self.excess.values())
            if new_score <= score * (1 + _MAX_SCORE_REGRESSION * rng.random() ** 8):
                score, max_excess = new_score, max(self.excess.values(), default=0)
                if (max_excess, score) < best[:2]:
                    best, effort_deadline = (
                        (max_excess, score, list(self.rank)),
                        self.effort + effort_factor * _MAX_STALL_EFFORT,
                    )
            else:
                self.rank[index] = old_rank
                for change in undo_log:
                    self._set_offset(*change)
        self._allocate_all(sorted(range(len(self.sizes)), key=best[2].__getitem__))

    def _allocate_all(self, order: Sequence[int]) -> None:
        for rank, index in enumerate(order):
            self.rank[index] = rank
        for index in order:
            self._set_offset(index, *self._find_lowest_offset(index))

    def _sample_move(self, rng: random.Random) -> tuple[int, float]:
        """Return a random (buffer, new rank) that reorders a conflict chain that exceeds `target_bytes`."""
        [index] = rng.choices(list(self.excess), list(self.excess.values()))
        chain = self.get_conflict_chain(index)
        index = rng.choice(chain)
        other = rng.choice(chain) if rng.random() < 0.6 else index
        if other == index:
            other = rng.choice(self.conflicts[index])[0]
        return index, self.rank[other] + rng.random() * (1 if self.rank[index] < self.rank[other] else -1) / 2

    def _update_offsets(self, moved: int) -> list[tuple[int, int, int]]:
        """Reallocate the buffers affected by the new rank of `moved`, and return an undo log."""
        rank = self.rank
        queued = {moved, *(other for other, _, _ in self.conflicts[moved])}
        queue = sorted((rank[index], index) for index in queued)
        undo_log = []
        while queue:
            _, index = heapq.heappop(queue)
            old_offset = self.offsets[index]
            undo_log.append((index, old_offset, self.predecessor[index]))
            self._set_offset(index, *self._find_lowest_offset(index))
            if self.offsets[index] != old_offset:
                for other, _, _ in self.conflicts[index]:
                    if other not in queued and rank[other] > rank[index]:
                        queued.add(other)
                        heapq.heappush(queue, (rank[other], other))
        return undo_log

    def _find_lowest_offset(self, index: int) -> tuple[int, int]:
        rank, offsets, current_rank = self.rank, self.offsets, self.rank[index]
        self.effort += len(self.conflicts[index]) + 8
        offset, predecessor = 0, -1
        excluded = [
            (offsets[i] + low, offsets[i] + high, i) for i, low, high in self.conflicts[index] if rank[i] < current_rank
        ]
        for low, high, other in sorted(excluded):
            if low >= offset:
                break
            if high > offset:
                offset, predecessor = round_up(high, self.alignments[index]), other
        return offset, predecessor

    def _set_offset(self, index: int, offset: int, predecessor: int) -> None:
        self.offsets[index], self.predecessor[index] = offset, predecessor
        if (excess_bytes := offset + self.sizes[index] - self.target_bytes) > 0:
            self.excess[index] = excess_bytes * excess_bytes
        else:
            self.excess.pop(index, None)
