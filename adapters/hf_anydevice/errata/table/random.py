"""Operators that draw random numbers. Their probes bring a generator of their own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ops.layouts import on_contiguous, through_a_copy
from ..row import Erratum, Known, Mend
from ._common import TORCH, always, given, has_strided_target

_FILLS = "normal_ uniform_ exponential_ bernoulli_.float bernoulli_.Tensor random_ random_.from random_.to"
# What the largest float32 below 1 turns into.
_LEAST_DRAW = 2**-24


def _without_zeros(operator: Any, noise: Tensor, rate: float = 1, **options: Any) -> Tensor:
    """Every other draw stays as it is, so a seed gives the samples that it gave before."""
    operator(noise, rate, **options)
    return noise.masked_fill_(noise == 0, max(_LEAST_DRAW / rate, torch.finfo(noise.dtype).tiny))


def _probe_strided_fill(device: torch.device) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    normal, uniform = (given(device, [[-50] * 4] * 3).T for _ in range(2))
    normal.normal_(generator=generator), uniform.uniform_(generator=generator)
    return bool((normal.cpu() > -50).all() and (uniform.cpu() > -50).all())


def _filled_flat(operator: Any, target: Tensor, *arguments: Any, **options: Any) -> Tensor:
    flat = (part.expand(target.shape).flatten() if isinstance(part, Tensor) else part for part in arguments)
    return target.copy_(operator(target.new_empty(target.numel()), *flat, **options).view(target.shape))


def _probe_five_dimensions(device: torch.device) -> bool:
    noise = torch.empty(2, 2, 2, 2, 2, dtype=torch.float32, device=device)
    return not torch.equal(*noise.normal_(generator=torch.Generator(device).manual_seed(0)).cpu())


def _probe_multinomial(device: torch.device) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    chances = given(device, [[0, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 1]]).T
    draws = (torch.multinomial(chances, count, count > 1, generator=generator) for count in (1, 2))
    return all(draw.cpu()[:, 0].tolist() == [2, 0, 3] for draw in draws)


ERRATA = [
    Erratum(
        "exponential-gives-zero",
        "mps",
        f"{TORCH}/issues/192577",
        fault="`exponential_` now and then gives zero, and `multinomial` then samples a token that has no "
        "chance.",
        remedy="Such a zero is raised to the least true draw.",
        known=Known("<2.14"),
        mends=[Mend("exponential_", always, _without_zeros)],
    ),
    Erratum(
        "strided-random-fill",
        "mps",
        f"{TORCH}/issues/165257",
        fault="`normal_`, `uniform_` and other random fills leave a tensor unchanged if it is not "
        "contiguous.",
        remedy="They fill a copy, which is copied back.",
        known=Known("<2.10", "<15"),
        mends=[Mend(_FILLS, has_strided_target, through_a_copy)],
        probe=_probe_strided_fill,
    ),
    Erratum(
        "random-fill-repeats",
        "mps",
        f"{TORCH}/issues/147624",
        fault="Random tensors of five dimensions or more, such as a video's latents, repeat along the first "
        "ones.",
        remedy="They are drawn flat.",
        known=Known("<2.7"),
        mends=[Mend(_FILLS, lambda target, *_, **__: target.dim() > 4, _filled_flat)],
        probe=_probe_five_dimensions,
    ),
    Erratum(
        "strided-multinomial",
        "mps",
        f"{TORCH}/pull/141515",
        fault="`multinomial` misreads probabilities that are not contiguous.",
        remedy="They are made contiguous first.",
        known=Known("<2.7"),
        mends=[Mend("multinomial", has_strided_target, on_contiguous)],
        probe=_probe_multinomial,
    ),
]
