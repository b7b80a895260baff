"""The cards' generators. Seeding starts no driver; reading or writing a state does."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from anydevice_simulator.native import ops

from ._cards import Card, device_count, index_of

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def get_rng_state(device: Card = "mlu") -> torch.Tensor:
    return ops.default_generator(index_of(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: Card = "mlu") -> None:
    ops.default_generator(index_of(device)).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    if device_count():
        ops.default_generator(-1).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        ops.default_generator(index).manual_seed(int(seed))


def seed() -> None:
    manual_seed(torch.Generator().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    return ops.default_generator(index_of(None)).initial_seed()
