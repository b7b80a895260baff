"""Random state in accelerate."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, fix, is_older
from .._conditions import ABSENT_FROM_OLD_LISTS

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "accelerator-resume-rng",
    "accelerate.checkpointing",
    prevents="wrong results",
    symptom="After Accelerator.load_state, dropout differs from an unbroken run's, with no error.",
    upstream="https://github.com/huggingface/accelerate/blob/v1.10.1/src/accelerate/checkpointing.py",
    when=[ABSENT_FROM_OLD_LISTS],
    releases_on={"mps": {"accelerate": "<1.16"}},
)
def accelerator_resume_rng(checkpointing: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    from .. import _generators

    # Newer releases use this key, so a checkpoint moves between them and older ones.
    upstream_key = f"torch_{backend.device_type}_manual_seed"

    def states_file(original: Original, arguments: tuple[Any, ...], options: dict[str, Any]) -> Path | None:
        from accelerate import PartialState

        if not backend.owns(PartialState().device):
            return None
        given = inspect.signature(original).bind(*arguments, **options).arguments
        folder = given.get("output_dir") or given["input_dir"]
        return Path(folder, f"{checkpointing.RNG_STATE_NAME}_{given['process_index']}.pkl")

    @patch.around(checkpointing, "save_accelerator_state")
    def save(original: Original, *arguments: Any, **options: Any) -> Any:
        folder = original(*arguments, **options)
        if path := states_file(original, arguments, options):
            _generators.add_to_file(path, backend, upstream_key)
        return folder

    @patch.around(checkpointing, "load_accelerator_state")
    def load(original: Original, *arguments: Any, **options: Any) -> Any:
        overrides = original(*arguments, **options)
        if (path := states_file(original, arguments, options)) and path.is_file():
            # As restricted as accelerate's own reading of it.
            saved = getattr(checkpointing, "load", torch.load)(path)
            _generators.restore(saved, path, backend, upstream_key)
        return overrides

    if not is_older("accelerate", "1.16"):
        from accelerate.utils import imports

        def unless_ours() -> tuple[str | None, Any]:
            """Hides the plug-in: accelerate would call functions that it may lack, halfway through saving."""
            found = imports.get_torch_accelerator_backend()
            return (None, None) if found[0] == backend.device_type else found

        patch.set(checkpointing, "get_torch_accelerator_backend", unless_ours)


@fix(
    "synchronize-rng",
    "accelerate.utils.random",
    prevents="errors",
    symptom="Naming the device in `rng_types` raises ValueError.",
    upstream="https://github.com/huggingface/accelerate/blob/v1.10.1/src/accelerate/utils/random.py",
    when=[ABSENT_FROM_OLD_LISTS],
    releases={"accelerate": "<1.16"},
)
def synchronize_rng(random: Any, backend: Backend, patch: Patcher) -> None:
    if backend.device_type in random.RNGType.list():
        raise NotNeeded("accelerate accepts this device's name")

    @patch.around(random, "synchronize_rng_states")
    def synchronize(original: Original, rng_types: list[Any], generator: Any = None) -> None:
        # Such a device serves one process, so there is no other generator to agree with.
        original([kind for kind in rng_types if kind != backend.device_type], generator)
