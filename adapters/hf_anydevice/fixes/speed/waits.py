"""Values that the libraries read from the device, each of which drains its queue."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, absent_before, calling_frame, fix, is_older
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

# Only the point at which the choice turns depends on it. Apple's chips have from 68 to 819 GB/s.
_BYTES_A_SECOND = 200e9


@fix(
    "unread-loss",
    "transformers.trainer",
    symptom="Trainer waits for the device twice in each micro-batch, to keep NaN out of its log.",
    devices="MPS, ROCm, MLU",
    versions="all",
    upstream=f"{SOURCE}/trainer.py",
)
def unread_loss(trainer: Any, backend: Backend, patch: Patcher) -> None:
    _retire_on_plugins(backend)
    from ..._modes import is_ordinary
    from ._loss import FilteredLoss

    @patch.around(trainer.Trainer, "training_step")
    def step(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        loss = original(self, *arguments, **options)
        # A step of the user's own, round this one, gets the plain loss. trl's only hand it on.
        is_for_loop = calling_frame("trl.trainer.").f_globals is vars(trainer)
        if (
            is_for_loop
            and self.args.logging_nan_inf_filter
            and is_ordinary(loss)
            and backend.owns(loss.device)
        ):
            return FilteredLoss.of(loss, self)
        return loss


@fix(
    "unread-masks",
    "transformers.masking_utils",
    "transformers.generation.utils",
    "transformers.tokenization_utils_base",
    "transformers.trainer",
    symptom="Each training step and each generated token waits for the device, to see if there is padding.",
    devices="all",
    versions="transformers 4.53 and later",
    upstream=f"{SOURCE}/masking_utils.py",
)
def unread_masks(module: Any, backend: Backend, patch: Patcher) -> None:
    absent_before("transformers", "4.53")
    from . import _padding, _positions

    match module.__name__.rpartition(".")[2]:
        case "trainer":
            if operations := sys.modules.get("accelerate.utils.operations"):  # its loaders move the batches
                patch.around(operations, "send_to_device")(_padding.moving)
        case "tokenization_utils_base":
            patch.around(module.BatchEncoding, "to")(_padding.moving)
        case "utils":
            patch.around(module.GenerationMixin, "_update_model_kwargs_for_generation")(_padding.extending)
        case _:
            patch.around(module, "_preprocess_mask_arguments")(_padding.preprocessing)
            patch.around(module, "_ignore_causal_mask_sdpa")(_padding.skipping_causal)
            if not is_older("transformers", "5.27"):
                patch.around(module, "_ignore_bidirectional_mask_sdpa")(_padding.skipping_bidirectional)
                patch.around(module, "create_recurrent_attention_mask")(_padding.for_recurrence)
                patch.around(module, "find_packed_sequence_indices")(_positions.finding_samples)


@fix(
    "experts-decoding",
    "transformers.integrations.moe",
    symptom="A mixture of experts waits for the device twice in each layer, for each generated token.",
    devices="MPS, MLU",
    versions="transformers 5.27 and later",
    upstream=f"{SOURCE}/integrations/moe.py",
)
def experts_decoding(moe: Any, backend: Backend, patch: Patcher) -> None:
    _retire_on_plugins(backend)
    absent_before("transformers", "5.27")
    if backend.device_type in moe._DEVICE_STRATEGIES:
        raise NotNeeded("transformers chooses for this device")
    _retire_with_grouped_kernel(backend)
    from ..._modes import is_ordinary

    patch.set_item(moe._DEVICE_STRATEGIES, backend.device_type, _without_grouped_kernel)

    @patch.around(moe, "get_best_experts_implementation")
    def choose(original: Original, experts: Any, *arguments: Any) -> str:
        # To pick experts from a packed weight would expand them all.
        is_packed = (
            not is_ordinary(experts.down_proj) and experts.down_proj.device.type == backend.device_type
        )
        return "grouped_mm" if is_packed else original(experts, *arguments)


@fix(
    "experts-offsets",
    "transformers.integrations.moe",
    symptom="In training, each layer of experts waits for the device six times, for the same numbers.",
    devices="MPS",
    versions="transformers 5.27 and later, on torch 2.9 and later",
    upstream="https://github.com/pytorch/pytorch/pull/194933",
)
def experts_offsets(moe: Any, backend: Backend, patch: Patcher) -> None:
    if not backend.compiles_each_shape:
        raise NotNeeded("this device's own code may want the offsets on the device")
    absent_before("transformers", "5.27")
    absent_before("torch", "2.9")
    _retire_with_grouped_kernel(backend)
    from ._eager import is_plain
    from ._offsets import on_host

    @patch.around(moe, "_grouped_mm")
    def product(original: Original, rows: Any, weights: Any, offsets: Any) -> Any:
        is_ours = is_plain(backend.device_type, rows, weights)
        return original(rows, weights, on_host(offsets) if is_ours else offsets)


def _without_grouped_kernel(device: object) -> tuple[float, bool]:
    return _BYTES_A_SECOND, False


def _retire_with_grouped_kernel(backend: Backend) -> None:
    from ...backends.probes import has_kernel

    if not is_older("torch", "2.9") and has_kernel("_grouped_mm", backend.device_type):
        raise NotNeeded("this device has a kernel for grouped products")


def _retire_on_plugins(backend: Backend) -> None:
    if not backend.is_known_upstream:
        raise NotNeeded("a plug-in may run the operators that this needs on the CPU")
