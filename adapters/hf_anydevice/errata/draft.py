"""Writes the start of a row for a fault that the table does not know."""

from __future__ import annotations

from typing import Any

import torch

from .. import backends
from ..ops.trials import machine
from . import switch
from .table import ERRATA


def start_of_row(operator: Any, call: str, device: torch.device) -> str:
    """Empty on a device that we do not serve, and where a row that is switched off has this operator."""
    if (backend := backends.for_device(device)) is None:
        return ""
    name = operator.name().removeprefix("aten::")
    switched_on = watch.errata if (watch := switch.watches.get(backend.name)) else []
    for erratum in ERRATA:
        families = (_family(named) for mend in erratum.mends for named in mend.operators.split())
        if erratum.backend == backend.name and erratum not in switched_on and _family(name) in families:
            return ""
    here = machine.describe(backend, device.index or 0)
    major, minor = map(int, here.torch.split(".")[:2])
    system = here.system and f">={here.system}"
    return f"""\
Erratum(
    "wrong-{_family(name).replace("_", "-")}",
    "{backend.name}",
    "LINK TO YOUR REPORT",
    fault={call + " is wrong."!r},
    remedy="The CPU computes such calls.",
    known=Known(">={major}.{minor},<{major}.{minor + 1}", "{system}", ({here.chip!r},)),
    mends=[Mend("{name}", always)],
    probe=lambda device: ...,
)"""


def _family(operator: str) -> str:
    return operator.partition(".")[0].strip("_")
