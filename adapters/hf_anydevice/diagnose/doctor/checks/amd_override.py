"""HSA_OVERRIDE_GFX_VERSION, which makes the runtime load another card's code."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from ..finding import Finding, ok, problem, warning
from .amd_cards import Card, target_name

VARIABLE = "HSA_OVERRIDE_GFX_VERSION"
_CHECK = "gfx-override"
_KNOWN_TO_WORK = {("gfx1031", "gfx1030"), ("gfx1032", "gfx1030")}
_FEWER_REGISTERS = {(true, posed) for true in ("gfx1102", "gfx1103") for posed in ("gfx1100", "gfx1101")}


def posed_target(card: Card) -> str:
    """The target whose code the runtime will load for this card."""
    return _parse(os.environ.get(_variable_for(card), "")) or card.target


def check(cards: Sequence[Card], built_targets: Sequence[str]) -> Iterator[Finding]:
    for name, value in sorted(os.environ.items()):
        if re.fullmatch(rf"{VARIABLE}(_\d+)?", name) and not _parse(value):
            fault = f"takes three numbers such as 10.3.0, not {value!r}" if value else "is set but empty"
            yield problem(
                _CHECK, f"{name} {fault}. That can stop the runtime from starting.", f"unset {name}"
            )
    for card in cards:
        variable = _variable_for(card)
        if card.target and (posed := _parse(os.environ.get(variable, ""))):
            yield _judge(variable, card.target, posed, card.target in built_targets)


def _judge(variable: str, true: str, posed: str, has_own_code: bool) -> Finding:
    setting, unset = f"{variable} passes your {true} off as {posed}.", f"unset {variable}"
    if true == posed:
        return warning(_CHECK, f"{variable} names the card's own target, {true}, and does nothing.", unset)
    if true[:-2] != posed[:-2] or (true.startswith("gfx101") and not posed.startswith("gfx101")):
        return problem(_CHECK, f"{setting} That is another instruction set: expect crashes.", unset)
    if (true, posed) in _FEWER_REGISTERS:
        return problem(
            _CHECK, f"{setting} The card has fewer registers, so some kernels fail or hang.", unset
        )
    if has_own_code:
        return problem(_CHECK, f"{setting} This torch has code for {true} itself, which is safer.", unset)
    if (true, posed) in _KNOWN_TO_WORK:
        return ok(_CHECK, f"{setting} That pair is known to work.")
    return warning(
        _CHECK, f"{setting} That pair is not known to be safe. AMD builds torch for {true}.", unset
    )


def _variable_for(card: Card) -> str:
    own = f"{VARIABLE}_{card.node}"
    return own if own in os.environ else VARIABLE


def _parse(value: str) -> str | None:
    found = re.fullmatch(r"(\d{1,2})\.(\d{1,3})\.(\d{1,3})", value.strip(), re.ASCII)
    return target_name(*map(int, found.groups())) if found else None
