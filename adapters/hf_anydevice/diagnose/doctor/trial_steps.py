"""The steps that the trial's child process runs. It reports after each, because the next may crash."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import json
import os
import sys
from typing import Any

import hf_anydevice

from ... import _releases, _variables
from ..._messages import UsageError
from .trial import COMPUTE, DEVICE, FIXES, IMPORT, KERNELS, LADDER, MARK

_LONGEST_MESSAGE = 400


def main() -> None:
    _report(hook_ran="hf_anydevice._boot" in sys.modules)  # nothing else has imported it yet
    _report(untested=_releases.untested())
    failures: dict[str, str] = {}
    steps = {IMPORT: _import_torch, DEVICE: _open_device, COMPUTE: _compute, FIXES: _apply_fixes}
    steps |= {KERNELS: _try_errata, LADDER: _try_kernels}  # last, since a faulty kernel may end the process
    for name, step in steps.items():
        if IMPORT in failures or (name in (COMPUTE, KERNELS, LADDER) and failures.keys() & {DEVICE, COMPUTE}):
            continue
        _report(last_step=name)
        try:
            step()
        except Exception as error:
            text = " ".join(str(error).strip().partition("\n\n")[0].split())
            failures[name] = f"{type(error).__name__}: {text[:_LONGEST_MESSAGE]}"
            _report(failures=failures)
    _report(last_step="")
    os._exit(0)  # a driver's own clean-up can hang, and has nothing to tell


def _report(**facts: Any) -> None:
    print(MARK + json.dumps(facts), flush=True)


def _import_torch() -> None:
    importlib.import_module("torch")


def _open_device() -> None:
    import torch

    from ... import backends
    from .._devices import name_of

    if name := _variables.chosen_device():
        try:
            backends.named(name)
        except UsageError as error:
            _report(refusal=str(error))
    backend = backends.current()
    _report(backend=backend.name if backend else "")
    if isinstance(backend, backends.Generic):
        if backend.is_named and (reason := backend.why_no_device()):
            raise RuntimeError(reason)
    elif backend is not None and not backend.is_available():
        torch.empty(1, device=backend.device_type)  # this raises the runtime's own explanation
    device = hf_anydevice.device()
    _report(device=device.type, device_name=name_of(device))
    if torch.version.hip and device.type == "cuda":
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        _report(
            targets=[card.gcnArchName.partition(":")[0] for card in cards],
            built_targets=[target.partition(":")[0] for target in torch.cuda.get_arch_list()],
        )


def _compute() -> None:
    import torch

    from ... import backends

    device = hf_anydevice.device()
    backend = backends.for_device(device)
    # Code for the wrong AMD card tends to fail in half precision first. A portable plug-in may have none.
    has_half = backend is not None and backend.why_no_autocast(torch.float16) is None
    left, right = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0)).half().double()
    expected = left @ right
    errors = {}
    for dtype in ("float32", "float16") if has_half else ("float32",):
        factors = [factor.to(getattr(torch, dtype)).to(device) for factor in (left, right)]
        product = torch.mm(*factors).cpu().double()
        errors[dtype] = ((product - expected).abs().max() / expected.abs().max()).item()
    _report(errors=errors)


def _try_errata() -> None:
    from ... import backends
    from ...errata.card import PRESENT
    from ...errata.watch import survey

    device = hf_anydevice.device()
    if (backend := backends.for_device(device)) is None or not backend.has_errata:
        return
    states, skipped = survey(backend, device), _variables.skipped_fixes()
    present = {erratum.name: state.value for erratum, state in states.items() if state in PRESENT}
    are_on = _variables.fixes_are_on() and "kernel-errata" not in skipped
    _report(
        errata_count=len(states),
        errata=present,
        errata_off=[name for name in present if name in skipped or not are_on],
    )


def _try_kernels() -> None:
    from ... import backends
    from ..kernels import survey

    device = hf_anydevice.device()
    if (backend := backends.for_device(device)) is None or not _variables.fixes_are_on():
        return
    _report(kernel_language=backend.kernel_language() or "")
    found = {}
    for name, choice in survey(backend, device):
        found[name] = choice
        _report(kernels=found)


def _apply_fixes() -> None:
    from ... import backends
    from ..._catalogue import import_all_targets

    if backends.current() is None or not _variables.fixes_are_on():
        return
    for library in ("accelerate", "transformers"):
        if importlib.util.find_spec(library):
            importlib.import_module(library)
    import_all_targets()
    _report(fixes=[dataclasses.asdict(status) for status in hf_anydevice.status()])
