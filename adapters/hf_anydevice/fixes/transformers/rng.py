"""Random state in Trainer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix
from .._conditions import ABSENT_FROM_OLD_LISTS, NUMBERED_CARDS

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py"


@fix(
    "trainer-resume-rng",
    "transformers.trainer",
    prevents="wrong results",
    symptom="After Trainer resumes, dropout differs from an unbroken run's, with no error.",
    upstream=_SOURCE,
    when=[ABSENT_FROM_OLD_LISTS],
)
def trainer_resume_rng(trainer: Any, backend: Backend, patch: Patcher) -> None:
    _keep_generators(trainer, backend, patch, lambda self: backend.owns(self.args.device))


@fix(
    "trainer-resume-cards",
    "transformers.trainer",
    prevents="wrong results",
    symptom="With several cards in one process, a resumed Trainer restores only one card's generator.",
    upstream=_SOURCE,
    when=[NUMBERED_CARDS],
)
def trainer_resume_cards(trainer: Any, backend: Backend, patch: Patcher) -> None:
    def uses_several_cards(self: Any) -> bool:
        if self.args.parallel_mode == trainer.ParallelMode.DISTRIBUTED:
            return False  # Trainer saves them all
        cards = {weight.device for weight in self.model.parameters() if backend.owns(weight.device)}
        # A model that sits on one card, but not the current one, is missed as well.
        return self.args.n_gpu > 1 or any(card.index != backend.module.current_device() for card in cards)

    _keep_generators(trainer, backend, patch, uses_several_cards)


def _keep_generators(trainer: Any, backend: Backend, patch: Patcher, matters: Callable[[Any], bool]) -> None:
    import torch

    from .. import _generators

    def states_file(self: Any, folder: str) -> Path:
        rank = f"_{self.args.process_index}" if self.args.world_size > 1 else ""
        return Path(folder, f"rng_state{rank}.pth")

    @patch.around(trainer.Trainer, "_save_rng_state")
    def save(original: Original, self: Any, output_dir: str) -> None:
        original(self, output_dir)
        if matters(self):
            _generators.add_to_file(states_file(self, output_dir), backend)

    @patch.around(trainer.Trainer, "_load_rng_state")
    def load(original: Original, self: Any, checkpoint: str | None) -> None:
        original(self, checkpoint)
        if checkpoint is not None and matters(self) and (path := states_file(self, checkpoint)).is_file():
            with getattr(trainer, "safe_globals", contextlib.nullcontext)():
                saved = torch.load(path)  # as restricted as Trainer's own reading of it
            _generators.restore(saved, path, backend)
