"""Where a quantized model is loaded, and what is said when it cannot be."""

from __future__ import annotations

import sys
import weakref
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..._messages import add_note, warn_once
from ...patching import NotNeeded, Original, Patcher, fix
from .._conditions import NOT_CUDA
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

_WAY_OUT = (
    "Load the unquantized model with `quantization_config=BitsAndBytesConfig(load_in_4bit=True)`, "
    "or, with transformers 5.27 or later, a GGUF, MLX, AWQ, GPTQ or compressed-tensors checkpoint."
)


@fix(
    "quantized-load-device",
    "transformers.quantizers.quantizer_bnb_4bit",
    "transformers.quantizers.quantizer_bnb_8bit",
    prevents="slowness",
    symptom="A 4-bit or 8-bit model with no device map lands on the CPU, and runs there without a word.",
    upstream=f"{SOURCE}/quantizers/quantizer_bnb_4bit.py",
    when=[NOT_CUDA],
    releases={"transformers": ">=4.48"},
)
def quantized_load_device(module: Any, backend: Backend, patch: Patcher) -> None:
    if find_spec("bitsandbytes") is None:
        raise NotNeeded("bitsandbytes is not installed")
    is_8bit = module.__name__.endswith("8bit")
    quantizer = module.Bnb8BitHfQuantizer if is_8bit else module.Bnb4BitHfQuantizer
    # The quantizers for which we chose the device, and the parts of their models that a script may call.
    placed: weakref.WeakSet[Any] = weakref.WeakSet()

    @patch.around(quantizer, "update_device_map")
    def choose(original: Original, self: Any, device_map: Any) -> Any:
        chosen = original(self, device_map)
        is_ours_to_choose = device_map is None and chosen == {"": "cpu"}
        places = device_map.values() if isinstance(device_map, dict) else [0] * bool(device_map)
        if not (is_ours_to_choose or any(map(backend.owns, places))) or not backend.is_available():
            return chosen
        import torch

        from ...backends import probes

        card = torch.empty(0, device=backend.device_type).device
        if is_8bit and not (backend.is_known_upstream or probes.multiplies(card, torch.float16)):
            if is_ours_to_choose:
                return chosen  # quantized-load-refusal says so
            raise RuntimeError(f"8-bit layers need float16, which {card} lacks. Use `load_in_4bit=True`.")
        if is_ours_to_choose:
            placed.add(self)
        return {"": card} if is_ours_to_choose else chosen

    def bridge(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        """On stock this model is on the CPU, so a script may hand it CPU tensors and expect them back."""
        from accelerate.utils import send_to_device

        places = {str(value.device) for value in (*arguments, *options.values()) if hasattr(value, "is_cpu")}
        is_ours = "cpu" in places and (self in placed or getattr(self, "is_quantized", False))
        card = next(self.parameters()).device if is_ours and not hasattr(self, "_hf_hook") else None
        if not backend.owns(card):
            return original(self, *arguments, **options)
        if original.__name__ != "generate":  # which samples where the prompt is, and calls `forward`
            arguments, options = send_to_device((arguments, options), card, skip_keys="past_key_values")
        result = original(self, *arguments, **options)
        return send_to_device(result, "cpu", skip_keys="past_key_values") if places == {"cpu"} else result

    def look_up(original: Original, weight: Any, indices: Any, *rest: Any, **options: Any) -> Any:
        if indices.is_cpu and weight.device.type == backend.device_type:
            return original(weight, indices.to(weight.device), *rest, **options).cpu()
        return original(weight, indices, *rest, **options)

    @patch.around(quantizer, "_process_model_after_weight_loading")
    def finish(original: Original, self: Any, model: Any, **options: Any) -> Any:
        for part in model.modules() if self in placed else ():
            if hasattr(part, "main_input_name"):
                placed.add(part)
                patch.around(sys.modules["torch"], "embedding")(look_up)
                for owner in (one for one in type(part).__mro__ if one.__module__.startswith("transformers")):
                    for name in {"forward", "generate"} & vars(owner).keys():
                        patch.around(owner, name)(bridge)
        return original(self, model, **options)


@fix(
    "quantized-load-refusal",
    "transformers.quantizers.auto",
    prevents="confusion",
    symptom="A quantized format that the device cannot run lands on the CPU in silence, "
    "or is refused with no way out.",
    upstream=f"{SOURCE}/quantizers/auto.py",
    releases={"transformers": ">=4.56"},
)
def quantized_load_refusal(auto: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(auto, "get_hf_quantizer")
    def explain(original: Original, config: Any, asked: Any, *rest: Any, **options: Any) -> Any:
        try:
            result = original(config, asked, *rest, **options)
        except (ImportError, RuntimeError, ValueError) as error:
            method = _method(config)
            if method not in (None, "bitsandbytes") and backend.is_available():
                cause = f"{method} needs a package or a GPU that this machine lacks"
                if isinstance(error, ImportError | RuntimeError) or "GPU" in str(error):
                    add_note(error, f"{cause}, and its kernels may not serve {backend.name}. {_WAY_OUT}")
            raise
        quantizer, chosen = result[0], result[-1]
        if quantizer is not None and isinstance(chosen, dict) and backend.is_available():
            was_asked_for = any(value is chosen for value in (*rest, *options.values()))
            if not was_asked_for and set(map(str, chosen.values())) == {"cpu"}:
                warn_once(
                    f"transformers loads this {_method(config)} model onto the CPU, and not {backend.name}. "
                    f"Pass `device_map` to choose. If its kernels do not run on {backend.name}: {_WAY_OUT}"
                )
        return result


def _method(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    method = getattr(settings, "__dict__", settings or {}).get("quant_method")
    return getattr(method, "value", method)
