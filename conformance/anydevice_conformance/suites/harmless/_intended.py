"""The differences that fixes intend. Each has its bound, and excuses nothing else."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping

import torch

from ._meter import Costs
from ._trial import Case


@dataclasses.dataclass(frozen=True)
class Intended:
    fix: str
    applies: Callable[[Case, torch.device], bool]
    # At most this many calls more than stock, of each operator named.
    more_operators: Mapping[str, int] = dataclasses.field(default_factory=dict)
    more_syncs: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # Stock is wrong here, as on the CPU or by chance. The values must be those of this stock case instead.
    values_of: Callable[[Case], Case] | None = None

    def deducted_from(self, patched: Costs, stock: Costs) -> Costs:
        return dataclasses.replace(
            patched,
            operators=patched.operators
            - ((patched.operators - stock.operators) & Counter(self.more_operators)),
            syncs=patched.syncs - ((patched.syncs - stock.syncs) & Counter(self.more_syncs)),
        )


INTENDED = (
    Intended(
        "checkpoint-rng",
        lambda case, device: case.feature == "checkpointed_dropout" and device.type not in ("cuda", "mlu"),
        values_of=lambda case: case._replace(feature="dropout"),
    ),
)


def intended_for(case: Case, device: torch.device) -> list[Intended]:
    return [entry for entry in INTENDED if entry.applies(case, device)]
