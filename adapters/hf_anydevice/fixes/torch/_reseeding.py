"""Saves and restores a generator that can be seeded, but whose state cannot be read."""

from __future__ import annotations

import functools
import hashlib
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ...backends import Generic

_SEED_BYTES = 7  # fits any signed 64-bit argument
_KEY = "PrivateUse1"


class Reseeding:
    """Seeds the generator afresh whenever its state is read, and that seed is the state.

    The new seed is drawn from the generator itself, so a run still depends on the user's seed alone.
    """

    def __init__(self, plugin: Generic) -> None:
        self._plugin = plugin
        # The last state read or set, and what the generator draws if nothing has used or seeded it since.
        self._untouched: tuple[int, bytes] | None = None
        self._sees_every_draw = False
        self._thread = threading.local()

    def precede_random_operators(self, library: torch.library.Library) -> None:
        """Reseed before each, so that reading the state in between changes no number."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            for operator in _random_operators():
                run = functools.partial(self._run, torch.library.get_kernel(operator, _KEY))
                library.impl(operator, run, _KEY, with_keyset=True)
        self._sees_every_draw = True

    def get_state(self, device: object = None) -> Tensor:
        seed = self._next_seed()
        self._seed_and_remember(seed)
        return torch.tensor(list(seed.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: Tensor, device: object = None) -> None:
        if new_state.shape != (8,) or new_state.dtype != torch.uint8:
            raise RuntimeError(f"This is not a state of the {self._plugin.device_type} generator.")
        self._seed_and_remember(int.from_bytes(bytes(new_state.tolist()), "little"))

    def get_states(self) -> list[Tensor]:
        return [self.get_state()] * self._plugin.card_count()  # one seed serves every card

    def set_states(self, new_states: list[Tensor]) -> None:
        self.set_state(new_states[0])

    def _run(self, kernel: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        if not getattr(self._thread, "is_drawing", False):
            self._plugin.module.manual_seed_all(self._next_seed())
            self._untouched = None
        return kernel.call_boxed(keys, *arguments, **options)

    def _next_seed(self) -> int:
        draw = self._draw()
        if self._untouched is not None and draw == self._untouched[1]:
            return self._untouched[0]
        return int.from_bytes(hashlib.sha256(draw).digest()[:_SEED_BYTES], "little")

    def _seed_and_remember(self, seed: int) -> None:
        self._plugin.module.manual_seed_all(seed)
        # Otherwise another card may draw unnoticed, and would be given the same seed again.
        if self._sees_every_draw or self._plugin.card_count() == 1:
            self._untouched = seed, self._draw()
            self._plugin.module.manual_seed_all(seed)

    def _draw(self) -> bytes:
        # A plug-in may draw on the CPU, whose state the caller has saved already.
        cpu_state = torch.get_rng_state()
        self._thread.is_drawing = True
        try:
            numbers = torch.empty(4, dtype=torch.float32, device=self._plugin.device_in_use).uniform_()
        finally:
            self._thread.is_drawing = False
        torch.set_rng_state(cpu_state)
        return repr(numbers.tolist()).encode()


def _random_operators() -> Iterator[Any]:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key(_KEY):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            # A plug-in may still register a kernel for an operator that torch has dropped.
            operator = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if operator is not None and torch.Tag.nondeterministic_seeded in operator.tags:
                yield operator
