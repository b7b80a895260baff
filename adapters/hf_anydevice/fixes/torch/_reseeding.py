"""A state for a generator that can be seeded but not read."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ...backends import Generic

_SEED_BYTES = 7  # fits any signed 64-bit argument


class Reseeding:
    """Reading the state seeds the generator afresh, and that seed is the state.

    The new seed is drawn from the generator itself, so a run still depends on the user's seed alone.
    """

    def __init__(self, plugin: Generic) -> None:
        self._plugin = plugin
        # The last seed, and what the generator would draw if nothing had used it since.
        self._untouched: tuple[int, bytes] | None = None

    def get_state(self, device: object = None) -> Tensor:
        draw = self._draw()
        # Asking twice must give one answer, or a caller that saves the state twice restores the wrong one.
        if self._untouched is not None and draw == self._untouched[1]:
            seed = self._untouched[0]
        else:
            seed = int.from_bytes(hashlib.sha256(draw).digest()[:_SEED_BYTES], "little")
        self._seed(seed)
        return torch.tensor(list(seed.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: Tensor, device: object = None) -> None:
        if new_state.shape != (8,) or new_state.dtype != torch.uint8:
            raise RuntimeError(f"This is not a state of the {self._plugin.device_type} generator.")
        self._seed(int.from_bytes(bytes(new_state.tolist()), "little"))

    def get_states(self) -> list[Tensor]:
        return [self.get_state()] * self._plugin.card_count()  # one seed serves every card

    def set_states(self, new_states: list[Tensor]) -> None:
        self.set_state(new_states[0])

    def _seed(self, seed: int) -> None:
        self._plugin.module.manual_seed_all(seed)
        # With more cards, another may have drawn while this one has not, and would repeat its numbers.
        if self._plugin.card_count() == 1:
            self._untouched = seed, self._draw()
            self._plugin.module.manual_seed_all(seed)

    def _draw(self) -> bytes:
        # A plug-in may draw on the CPU, whose state the caller has saved already.
        cpu_state = torch.get_rng_state()
        numbers = torch.empty(4, dtype=torch.float32, device=self._plugin.device_in_use).uniform_().tolist()
        torch.set_rng_state(cpu_state)
        return repr(numbers).encode()
