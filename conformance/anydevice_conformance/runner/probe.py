"""A child process that prints which device it finds, or its errata, so that the runner needs no torch."""

from __future__ import annotations

import contextlib
import os
import sys

import msgspec

import hf_anydevice
from hf_anydevice._messages import UsageError

from ..results import Device, Kind


def _find() -> Device | None:
    import torch  # noqa: F401 (a simulated device appears with it)

    from hf_anydevice import _variables, backends
    from hf_anydevice._catalogue import check_skipped

    chosen = _variables.chosen_device()
    try:
        check_skipped()
        named = backends.named(chosen) if chosen else None
    except UsageError as error:  # elsewhere only a warning, but here it would test the wrong thing
        sys.exit(f"hf-anydevice: {error}")
    if isinstance(named, backends.Generic) and (problem := named.why_no_device()):
        sys.exit(f"hf-anydevice: {problem}")
    device = hf_anydevice.device()
    if device.type == "cpu":
        return None
    backend = backends.for_device(device)
    profile = os.environ.get("HF_ANYDEVICE_SIMULATE", "")
    if profile:
        kind = Kind.SIMULATED
    else:
        kind = Kind.SOFTWARE if backend and backend.is_software_renderer() else Kind.HARDWARE
    name, description = (backend.name, backend.description()) if backend else (device.type, device.type)
    return Device(name, device.type, description, kind, profile, chosen)


def _errata() -> dict[str, str]:
    import torch  # noqa: F401

    from hf_anydevice import backends
    from hf_anydevice.errata.watch import survey

    backend = backends.for_device(device := hf_anydevice.device())
    states = survey(backend, device) if backend and backend.has_errata else {}
    return {erratum.name: state.value for erratum, state in states.items()}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        found = _errata() if "errata" in sys.argv else _find()
    print(f"\n{msgspec.json.encode(found).decode()}")
