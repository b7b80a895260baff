"""Reads the environment variables. Letter case and spaces do not matter."""

from __future__ import annotations

import os
from collections.abc import Collection

from ._messages import UsageError, warn_once

# `hf-anydevice run` hands its request to the script's interpreter, and on to its children, in these.
PROFILER_REQUEST = "_HF_ANYDEVICE_PROFILE"
VERIFIER_REQUEST = "_HF_ANYDEVICE_VERIFY"

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def fixes_are_on() -> bool:
    return _switch("HF_ANYDEVICE", default=True)


def redirect_is_on() -> bool:
    return _switch("HF_ANYDEVICE_REDIRECT", default=False)


def keeps_weights_packed(default: bool) -> bool:
    return _switch("HF_ANYDEVICE_PACKED", default)


def wants_our_kernels() -> bool | None:
    """None leaves it to their trials."""
    value = _read("HF_ANYDEVICE_KERNELS")
    if value and value not in _ON + _OFF:
        warn_once(f"HF_ANYDEVICE_KERNELS takes 1 or 0, not {value!r}. Going on without it.")
    return value in _ON if value in _ON + _OFF else None


def chosen_device() -> str:
    return _read("HF_ANYDEVICE_DEVICE")


def skipped_fixes() -> set[str]:
    return set(_read("HF_ANYDEVICE_SKIP").replace("_", "-").replace(",", " ").split())


def operators_on_cpu() -> list[str]:
    return _read("HF_ANYDEVICE_ON_CPU").replace(",", " ").split()


def check_skipped_fixes(fixes: Collection[str], errata: Collection[str]) -> None:
    if unknown := sorted(skipped_fixes().difference(fixes, errata)):
        raise UsageError(
            f"HF_ANYDEVICE_SKIP names no such fix: {', '.join(unknown)}. "
            f"The fixes are: {', '.join(sorted(fixes))}. docs/errata.md lists the errata."
        )


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _switch(variable: str, default: bool) -> bool:
    value = _read(variable)
    if value in _ON + _OFF:
        return value in _ON
    if value:
        warn_once(f"{variable} takes 1 or 0, not {value!r}. Going on with {int(default)}.")
    return default
