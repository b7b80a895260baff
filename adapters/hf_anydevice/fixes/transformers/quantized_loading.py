"""Where a quantized model is loaded, and what is said when it cannot be."""

from __future__ import annotations

import functools
import weakref
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..._messages import add_note, warn_once
from ...patching import NotNeeded, Original, Patcher, fix
from .._conditions import NOT_CUDA

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/quantizers"
_WAY_OUT = (
    "Load the unquantized model with `quantization_config=BitsAndBytesConfig(load_in_4bit=True)`, "
    "or a checkpoint in a format that runs there: 4-bit bitsandbytes, FP8 or MXFP4."
)


@fix(
    "quantized-load-device",
    "transformers.quantizers.quantizer_bnb_4bit",
    "transformers.quantizers.quantizer_bnb_8bit",
    symptom="A 4-bit or 8-bit model with no device map lands on the CPU, and runs there without a word.",
    upstream=f"{_SOURCE}/quantizer_bnb_4bit.py",
    when=[NOT_CUDA],
    releases={"transformers": ">=4.48"},
)
def quantized_load_device(module: Any, backend: Backend, patch: Patcher) -> None:
    if find_spec("bitsandbytes") is None:
        raise NotNeeded("bitsandbytes is not installed")
    is_8bit = module.__name__.endswith("8bit")
    quantizer = module.Bnb8BitHfQuantizer if is_8bit else module.Bnb4BitHfQuantizer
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
            raise RuntimeError(
                f"8-bit layers compute in float16, which {card} lacks. Use `load_in_4bit=True`."
            )
        if not is_ours_to_choose:
            return chosen
        placed.add(self)
        return {"": card}

    @patch.around(quantizer, "_process_model_after_weight_loading")
    def finish(original: Original, self: Any, model: Any, **options: Any) -> Any:
        if self in placed and (first := next(filter(_holds_parameters, model.modules()), None)):
            first.register_forward_pre_hook(functools.partial(_follow_first_input, model))
        return original(self, model, **options)


@fix(
    "quantized-load-refusal",
    "transformers.quantizers.auto",
    symptom="A quantized format that the device cannot run lands on the CPU in silence, "
    "or is refused with no way out.",
    upstream=f"{_SOURCE}/auto.py",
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
    method = (settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})).get(
        "quant_method"
    )
    return getattr(method, "value", method)


def _holds_parameters(module: Any) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _follow_first_input(model: Any, first: Any, inputs: tuple[Any, ...]) -> None:
    """A script that hands CPU tensors to the model counts on finding it there, as it does on stock."""
    for key, hook in list(first._forward_pre_hooks.items()):
        if getattr(hook, "func", None) is _follow_first_input:
            del first._forward_pre_hooks[key]
    place = next(first.parameters()).device
    if place.type != "cpu" and inputs and str(getattr(inputs[0], "device", "")) == "cpu":
        warn_once(
            f"the quantized model was loaded onto {place}, but its inputs are on the CPU, so it moves there. "
            "For speed, move the inputs: `inputs.to(model.device)`."
        )
        import torch

        torch.nn.Module.to(model, "cpu")  # transformers' own `to` refuses some 8-bit models
