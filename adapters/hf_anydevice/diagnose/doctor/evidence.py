"""All that the checks go by."""

from __future__ import annotations

from dataclasses import dataclass

from .machine import Machine
from .packages import TorchBuild
from .trial import Trial


@dataclass(frozen=True)
class Evidence:
    machine: Machine
    torch: TorchBuild | None
    trial: Trial
