"""A child process that prints which device it finds, or facts about it, so that the runner needs no torch."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import msgspec

import hf_anydevice
from hf_anydevice._messages import UsageError

from ..results import Device, Kind
from . import children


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


def _kernels() -> dict[str, Any]:
    import torch  # noqa: F401

    from hf_anydevice import backends
    from hf_anydevice.diagnose.kernels import survey

    backend = backends.for_device(device := hf_anydevice.device())
    return dict(survey(backend, device)) if backend else {}


def _decoding() -> dict[str, Any] | None:
    import torch  # noqa: F401

    from hf_anydevice import backends
    from hf_anydevice.diagnose.bench import decoding, display
    from hf_anydevice.diagnose.kernels import may_have_kernels
    from hf_anydevice.diagnose.privacy import public_text

    backend = backends.for_device(device := hf_anydevice.device())
    if backend is None or not may_have_kernels(backend):
        return None
    found = display.decoding_as_json(decoding.measure(backend, device))
    for decoder in found["decoders"]:
        decoder["error"] = public_text(decoder["error"])  # the only text that is not our own
    return found


_QUESTIONS: dict[str, Callable[[], Any]] = {"errata": _errata, "kernels": _kernels, "decoding": _decoding}

if __name__ == "__main__":
    if sys.argv[1:]:
        children.end_with_the_runner()
    with contextlib.redirect_stdout(sys.stderr):
        found = _QUESTIONS[sys.argv[1]]() if sys.argv[1:] else _find()
    print(f"\n{msgspec.json.encode(found).decode()}", flush=True)
