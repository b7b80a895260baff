"""What one row of the table holds."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..ops.trials.machine import Machine


class Known(NamedTuple):
    """Where a fault has been reported. Releases are written as ">=A,<B", and an empty field means any."""

    torch: str = ""
    # The release of macOS or of ROCm.
    system: str = ""
    # How the chips' names begin.
    chips: tuple[str, ...] = ("",)
    platform: str = ""

    def covers(self, machine: Machine) -> bool:
        return (
            _is_within(machine.torch, self.torch)
            and _is_within(machine.system, self.system)
            and machine.chip.startswith(self.chips)
            and self.platform in ("", machine.platform)
        )


class Mend(NamedTuple):
    """The calls that meet a fault, and what is done with them. It serves in-place and `out=` forms too."""

    # Overloads of torch.ops.aten, such as "mm add.Tensor".
    operators: str
    # Takes the operator's arguments. torch leaves out the trailing ones that have their default.
    trigger: Callable[..., object]
    # Takes the operator, which it may call, and then its arguments. Without one the CPU computes the call.
    way_round: Callable[..., Any] | None = None
    # These spare small calls the trigger. It holds only if the leading tensors have a side of this length,
    # and so many elements in all.
    long_side: int = 0
    elements: int = 0
    # For an operator that torch writes in terms of others. Autograd then differentiates the way round.
    above_autograd: bool = False


class When(enum.Enum):
    """When a probe runs."""

    FIRST_USE = "at the device's first use"
    # For a probe that would make torch load a library, or read a setting, before the program does.
    FIRST_CALL = "at the operator's first call"
    # For one that needs much memory or time.
    FIRST_TRIGGER = "at the first such call"


@dataclass(frozen=True, eq=False)
class Erratum:
    name: str
    backend: str
    reference: str
    # A sentence each for the user: which calls go wrong, and what is done with them.
    fault: str
    remedy: str
    known: Known | None
    mends: Sequence[Mend]
    # The smallest call that shows the fault. What it returns on the device must equal what it returns on the
    # CPU; or it judges by itself, and returns whether all was right. It uses neither autograd nor a global
    # generator. There is none where it would end the process, or need gigabytes.
    probe: Callable[[torch.device], Any] | None = None
    when: When = When.FIRST_USE
    # Whether the fault is an error. Otherwise a probe that raises shows only that it cannot run here.
    raises: bool = False
    # The fault comes only now and then, or damages other memory: where it is known, the probe is not asked.
    trusts_reports: bool = False
    # False while a switch of the user's keeps the probe from reaching the kernel.
    can_probe: Callable[[], bool] = lambda: True

    def is_reported_on(self, machine: Machine) -> bool:
        return self.known is not None and self.known.covers(machine)


def _is_within(release: str, bounds: str) -> bool:
    """A development build may have a fault of the release that it leads to, and may lack its mend."""
    return all(
        Version(release) < Version(bound.version)
        if bound.operator == "<"
        else Version(release) >= Version(f"{bound.version}.dev0")
        for bound in SpecifierSet(bounds)
    )
