"""A random operator cannot be repeated, so its draws are tested against its law (its distribution).

Each law takes the outputs and the call's arguments, and says what is wrong. They use torch alone, because
their source is copied into the script that shows a fault.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import torch

Law = Callable[[list[Any], dict[str, Any]], str]


def misfit(draws: torch.Tensor, share_below: Callable[[torch.Tensor], torch.Tensor]) -> str:
    """Right draws fail this Kolmogorov-Smirnov test once in a billion calls."""
    if not draws.numel():
        return ""
    flat = draws.flatten()
    values = torch.cat([flat.min()[None], flat[:: len(flat) // 2**16 | 1].sort()[0], flat.max()[None]])
    values, eps = values.double(), torch.finfo(draws.dtype).eps if draws.is_floating_point() else 0
    rounding = eps * (values.abs() + values.abs().mean() / 16) + 1e-30 if eps else 0.5
    least, most = share_below(values - rounding), share_below(values + rounding)
    if not (values.isfinite().all() and most[0] > 0 and least[-1] < 1):
        return f"it drew values from {values[0]:.6g} to {values[-1]:.6g}, which it cannot"
    count = len(values) - 2
    ranks = torch.arange(count, dtype=torch.float64) / count
    gap = torch.maximum(least[1:-1] - ranks, ranks + 1 / count - most[1:-1]).max()
    return f"{gap:.0%} of its draws are out of place" if gap > math.sqrt(10.8 / count) + 2 * eps else ""


def uniform(outputs: list[Any], given: dict[str, Any]) -> str:
    low, high = given.get("from", 0), given.get("to", 1)
    return misfit(outputs[0], lambda x: ((x - low) / (high - low)).clamp(0, 1)) if low < high else ""


def integers(outputs: list[Any], given: dict[str, Any]) -> str:
    low, high = given.get("from", given.get("low", 0)), given.get("to", given.get("high"))
    return misfit(outputs[0], lambda x: ((x.floor() + 1 - low) / (high - low)).clamp(0, 1))


def normal(outputs: list[Any], given: dict[str, Any]) -> str:
    mean, deviation = given.get("mean", 0), given.get("std", 1)
    return misfit(outputs[0], lambda x: torch.special.ndtr((x - mean) / deviation)) if deviation else ""


def exponential(outputs: list[Any], given: dict[str, Any]) -> str:
    """Sampling divides by these, so a zero picks a token that has no chance."""
    if outputs[0].dtype != torch.float16 and not outputs[0].all():
        return "it drew a zero, which it cannot"
    return misfit(outputs[0], lambda x: -torch.expm1(-given["lambd"] * x))


def coin(outputs: list[Any], given: dict[str, Any]) -> str:
    draws, chances = outputs[0], torch.as_tensor(given.get("p", given["self"])).double()
    if ((draws != 0) & (draws != 1)).any() or ((chances - draws.double()).abs() == 1).any():
        return "it drew values that have no chance"
    gap = (draws.double() - chances).mean().abs()
    return f"its rate is off by {gap:.0%}" if gap > math.sqrt(10.8 / max(1, draws.numel())) + 0.01 else ""


def dropout(outputs: list[Any], given: dict[str, Any]) -> str:
    kept = 1 if given["train"] is False else 1 - given["p"]
    expected = given["input"].double() * outputs[1] / (kept or 1)
    limits = torch.finfo(outputs[0].dtype)
    close = torch.isclose(outputs[0].double(), expected, max(2 * limits.eps, 1e-5), limits.tiny)
    if not (close | ~(expected.abs() < limits.max)).all():
        return "its result is not its input times its mask"
    return coin(outputs[1:], {"self": kept})


def permutation(outputs: list[Any], given: dict[str, Any]) -> str:
    is_whole = torch.equal(outputs[0].sort()[0], torch.arange(given["n"]).to(outputs[0].dtype))
    return "" if is_whole else "its result is not a permutation"


def choice(outputs: list[Any], given: dict[str, Any]) -> str:
    picks, chances = outputs[0], given["self"]
    if picks.min() < 0 or picks.max() >= chances.shape[-1]:
        return "it picked an entry that does not exist"
    if not given["replacement"] and (picks.sort()[0].diff() == 0).any():
        return "it picked an entry twice"
    possible = (chances > 0).sum(-1, keepdim=True) >= (1 if given["replacement"] else picks.shape[-1])
    return (
        "it picked an entry that has no chance" if (possible & (chances.gather(-1, picks) == 0)).any() else ""
    )


_BY_NAME: dict[str, Law] = {
    r"uniform_?|rand(_like)?": uniform,
    r"random_?|randint(_like)?": integers,
    r"normal_?|randn(_like)?": normal,
    r"exponential_?": exponential,
    r"bernoulli_?": coin,
    r"native_dropout": dropout,
    r"randperm": permutation,
    r"multinomial": choice,
}


def is_random(operator: Any, given: dict[str, Any]) -> bool:
    is_switched_off = given.get("dropout_p") == 0 or given.get("training") is False
    return torch.Tag.nondeterministic_seeded in operator.tags and not is_switched_off


def law_for(name: str, given: dict[str, Any]) -> Law | None:
    law = next((law for pattern, law in _BY_NAME.items() if re.fullmatch(pattern, name)), None)
    has_many_laws = any(isinstance(given.get(name), torch.Tensor) for name in ("mean", "std", "high"))
    is_unbounded = law is integers and given.get("to", given.get("high")) is None
    is_complex = getattr(given.get("dtype") or getattr(given.get("self"), "dtype", None), "is_complex", False)
    return None if has_many_laws or is_unbounded or is_complex else law
