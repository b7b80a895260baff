"""Precision flags, and float64, in transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import NotNeeded, Original, Patcher, fix, is_older
from .._conditions import HAS_AUTOCAST, LACKS_FLOAT64, NOT_CUDA
from .._modules import MODEL_FILES, visit_model_files
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "trainer-bf16",
    "transformers.utils.import_utils",
    prevents="errors",
    symptom="bf16=True is refused, or scripts that ask are told that the device has no bf16.",
    upstream=f"{SOURCE}/utils/import_utils.py",
    when=[NOT_CUDA, HAS_AUTOCAST],
    releases_on={"mps": {"transformers": "<4.56"}, "mlu": {"transformers": "<5.4"}},
)
def trainer_bf16(import_utils: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    @patch.around(import_utils, "is_torch_bf16_gpu_available")
    def has_bf16(original: Original) -> bool:
        return backend.why_no_autocast(torch.bfloat16) is None if backend.is_available() else original()


@fix(
    "trainer-tf32",
    "transformers.training_args",
    prevents="errors",
    symptom="tf32=True is refused, and tf32=False switches nothing off.",
    upstream=f"{SOURCE}/training_args.py",
)
def trainer_tf32(training_args: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(training_args.TrainingArguments, "__post_init__")
    def post_init(original: Original, self: Any) -> None:
        if self.tf32 is None or self.use_cpu or not backend.is_available():
            original(self)
            return
        wanted, self.tf32 = self.tf32, None
        try:
            original(self)
        finally:
            self.tf32 = wanted
        if backend.has_tf32():
            backend.allow_tf32(wanted)
        elif wanted:
            warn_once(f"this {backend.name} device has no TF32, so tf32=True trains in full float32.")


@fix(
    "autocast-queries",
    "transformers.models.nemotron.modeling_nemotron",
    "transformers.models.esm.modeling_esmfold",
    prevents="wrong results",
    symptom="Nemotron and ESMFold ask whether CUDA's autocast is on, and so take other dtypes than on CUDA.",
    upstream=f"{SOURCE}/models/nemotron/modeling_nemotron.py",
    when=[NOT_CUDA, HAS_AUTOCAST],
)
def autocast_queries(model: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    from ...ops.autocast import switched_on

    device_type = backend.device_type

    if "nemotron" in model.__name__:
        # From torch 2.16 a question that names no device is about the accelerator, so that is on too.
        with switched_on(device_type), torch.autocast("cpu", torch.bfloat16):
            values = model._cast_if_autocast_enabled("cpu", torch.ones(1, dtype=torch.float32, device="cpu"))
        if values[-1].dtype == torch.bfloat16:
            raise NotNeeded("the model asks its own device")

        @patch.around(model, "_cast_if_autocast_enabled")
        def cast(original: Original, *arguments: Any) -> Any:
            values = original(*arguments)
            if not torch.is_autocast_enabled(device_type):
                return values
            return torch.amp.autocast_mode._cast(values, device_type, torch.get_autocast_dtype(device_type))

    else:
        if not is_older("transformers", "4.53") and _asks_by_device(model.is_fp16_enabled):
            raise NotNeeded("the model asks its own device")

        @patch.around(model, "is_fp16_enabled")
        def is_fp16(original: Original, *arguments: Any) -> bool:
            if torch.is_autocast_enabled(device_type):
                return torch.get_autocast_dtype(device_type) == torch.float16
            return original(*arguments)


def _asks_by_device(is_fp16_enabled: Any) -> bool:
    import torch

    with torch.autocast("cpu", torch.float16):
        return is_fp16_enabled("cpu")


@fix(
    "float64-on-cpu",
    *MODEL_FILES,
    prevents="errors",
    symptom="A model's float64 steps raise, or are rounded to float32 with one warning at most.",
    upstream=f"{SOURCE}/models/ergo/modeling_ergo.py",
    when=[LACKS_FLOAT64],
)
def float64_on_cpu(module: Any, backend: Backend, patch: Patcher) -> None:
    from .._float64_steps import guard_steps

    visit_model_files(module, patch, lambda model_file: guard_steps(model_file, backend, patch))
