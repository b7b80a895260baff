"""Checks the environment variables of this package."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator

from .... import _variables
from ...._catalogue import check_skipped
from ...._messages import UsageError
from ..._simulation import is_simulated
from ..finding import Finding, problem, warning
from . import Evidence

_SWITCHES = ("HF_ANYDEVICE", "HF_ANYDEVICE_KERNELS", "HF_ANYDEVICE_PACKED", "HF_ANYDEVICE_REDIRECT")
_KNOWN = (*_SWITCHES, *(f"HF_ANYDEVICE_{name}" for name in ("DEVICE", "ON_CPU", "SIMULATE", "SKIP")))


def check(evidence: Evidence) -> Iterator[Finding]:
    for name in sorted(os.environ):
        if re.fullmatch(r"HF_?ANY_?DEVICE\w*", name, re.IGNORECASE | re.ASCII) and name not in _KNOWN:
            (nearest,) = difflib.get_close_matches(name.upper(), _KNOWN, n=1, cutoff=0)
            # A command is shown as it is, so it may not hold a name that could be private.
            is_typo = difflib.SequenceMatcher(None, name.upper(), nearest).ratio() > 0.95
            command = f"unset {name}" if is_typo else "env | grep -i '^hf_*any_*device'"
            yield warning("variable", f"Nothing reads {name}. Did you mean {nearest}?", command)
    for name in _SWITCHES:
        value = os.environ.get(name, "").strip().lower()
        if value not in ("", *_variables._ON, *_variables._OFF):
            yield problem("variable", f"{name} takes 1 or 0, not {value!r}.", f"unset {name}")
        elif name == "HF_ANYDEVICE" and value in _variables._OFF:
            yield warning("variable", f"{name}={value} turns every fix off.", f"unset {name}")
    try:
        check_skipped()
    except UsageError as error:
        yield problem("variable", str(error), "unset HF_ANYDEVICE_SKIP")
    if refusal := evidence.trial.refusal:
        without_referral = re.sub(r" `hf-anydevice doctor`[^.]*\.", "", refusal)
        yield problem("variable", without_referral, "unset HF_ANYDEVICE_DEVICE")
    if is_simulated():
        yield warning(
            "simulated",
            "The device is simulated on the CPU, so this report says nothing about your own hardware.",
            "unset HF_ANYDEVICE_SIMULATE",
        )
