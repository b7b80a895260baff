"""Each module's `check(evidence)` yields findings. Two serve any machine, and the rest one kind of device."""

from typing import NamedTuple

from ..machine import Machine
from ..packages import TorchBuild
from ..trial import Trial


class Evidence(NamedTuple):
    machine: Machine
    torch: TorchBuild | None
    trial: Trial
