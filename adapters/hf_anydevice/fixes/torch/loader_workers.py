"""Data loaders whose data set or collator holds a tensor on the device."""

from __future__ import annotations

import copy
import re
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, NoReturn

from ..._messages import warn_once
from ...patching import Original, Patcher, fix
from .._conditions import NOT_CUDA

if TYPE_CHECKING:
    from ...backends import Backend

_CANNOT_BE_SENT = re.compile(r"_share_(filename|fd)_: only available on CPU")


@fix(
    "loader-workers",
    "torch.utils.data.dataloader",
    prevents="errors",
    symptom='Spawned workers of a data loader raise "only available on CPU" if its collator holds the model.',
    upstream="https://github.com/pytorch/pytorch/issues/87688",
    when=[NOT_CUDA],
)
def loader_workers(loaders: Any, backend: Backend, patch: Patcher) -> None:
    """The loader does without workers. A copy of the model in each would take memory, and would go stale."""
    import torch
    from torch.multiprocessing import reductions

    @patch.around(reductions, "reduce_storage", tables=[ForkingPickler._extra_reducers])  # type: ignore[attr-defined]
    def send(original: Original, storage: Any) -> Any:
        """A worker's queue drops a batch that it cannot send, and the loader would wait for it for ever."""
        try:
            return original(storage)
        except RuntimeError as error:
            if torch.utils.data.get_worker_info() is None or not _CANNOT_BE_SENT.match(str(error)):
                raise
        return _refuse_batch, (backend.name,)

    @patch.around(loaders.DataLoader, "__iter__")
    def iterate(original: Original, self: Any) -> Any:
        if not self.num_workers:
            return original(self)
        generator = self.generator or torch.default_generator
        state = generator.get_state()
        try:
            return original(self)
        except RuntimeError as error:
            if not _CANNOT_BE_SENT.match(str(error)):
                raise
        warn_once(
            f"a data loader's data set or collator holds a tensor on {backend.name}, which cannot be sent to "
            "a worker. So this process loads the data, as with num_workers=0."
        )
        generator.set_state(state)  # the attempt drew a seed, which would change the order of the samples
        alone = copy.copy(self)
        vars(alone).update(num_workers=0, timeout=0)
        return original(alone)


def _refuse_batch(device: str) -> NoReturn:
    raise RuntimeError(
        f"A data loader's worker has moved a batch to {device}, from where it cannot be sent. "
        "Move each batch in the training loop instead, or set num_workers=0."
    )
