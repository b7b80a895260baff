"""What torch expects of a plug-in's module, and bare plug-ins leave out. Nothing that exists is replaced."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from ...ops.kernels import kernel_library
from ...patching import NotNeeded, Original, Patcher, fix
from .._conditions import PLUGIN, imported_plugin

if TYPE_CHECKING:
    from ...backends import Backend

_OPENCL = "https://github.com/artyom-beilis/pytorch_dlprim/blob/master/python/pytorch_ocl/__init__.py"
_EXACT_IN_FLOAT32 = 2**24


@fix(
    "plugin-device-queries",
    "torch",
    prevents="errors",
    symptom="With the plug-in imported, Accelerator and data loaders raise, even on the CPU.",
    upstream=_OPENCL,
    when=[PLUGIN],
)
def supply_device_queries(torch: Any, backend: Backend, patch: Patcher) -> None:
    from ...backends import probes

    plugin = imported_plugin()
    queries: dict[str, object] = {
        "is_available": lambda: probes.allocates(plugin.device_type, 0),
        "device_count": lambda: probes.count_cards(plugin.device_type),
    }
    if hasattr(torch, "accelerator"):
        queries["current_device"] = torch.accelerator.current_device_index
        queries["set_device"] = torch.accelerator.set_device_index
    _supply(plugin.module, queries, patch)

    # A data loader pins its batches for any device that is available.
    @patch.around(torch.utils.data._utils.pin_memory, "pin_memory")
    def pin_if_possible(original: Original, data: Any, *arguments: Any, **options: Any) -> Any:
        return original(data, *arguments, **options) if probes.pins_memory() else data


@fix(
    "plugin-autocast-query",
    "torch",
    prevents="errors",
    symptom="torch.autocast raises even when disabled, as in rotary embeddings and checkpointing.",
    upstream="https://github.com/pytorch/pytorch/blob/v2.13.0/torch/amp/autocast_mode.py",
    when=[PLUGIN],
)
def supply_autocast_query(torch: Any, backend: Backend, patch: Patcher) -> None:
    from ..._modes import constant_when_compiled
    from ...backends import probes

    plugin = imported_plugin()
    # A compiled model enters autocast too, and must not trace the probe.
    dtypes = constant_when_compiled(lambda: list(probes.autocast_dtypes(torch.device(plugin.device_type, 0))))
    _supply(plugin.module, {"get_amp_supported_dtype": dtypes}, patch)


@fix(
    "plugin-random-state",
    "torch",
    prevents="wrong results",
    symptom="The generator's state cannot be read: checkpointing with dropout gives wrong gradients, "
    "and a resumed run draws other numbers.",
    upstream=_OPENCL,
    when=[PLUGIN],
)
def supply_random_state(torch: Any, backend: Backend, patch: Patcher) -> None:
    from ._reseeding import Reseeding

    plugin = imported_plugin()
    module = plugin.module
    functions: dict[str, object] = {}
    if not hasattr(module, "get_rng_state"):
        if not hasattr(module, "manual_seed_all"):
            raise NotNeeded("the plug-in has no generator of its own to seed")
        generator = Reseeding(plugin)
        if hasattr(torch.library, "get_kernel"):
            library = kernel_library(torch, patch)
            generator.precede_random_operators(library)
        functions.update(get_rng_state=generator.get_state, set_rng_state=generator.set_state)
        functions.update(get_rng_state_all=generator.get_states, set_rng_state_all=generator.set_states)
    else:
        cards = lambda: range(plugin.card_count())  # noqa: E731
        functions["get_rng_state_all"] = lambda: [module.get_rng_state(card) for card in cards()]
        functions["set_rng_state_all"] = functools.partial(_set_each_state, module)
    # Checkpointing replays the generator only where it finds these two.
    functions["_initialized"] = True
    functions["device"] = getattr(getattr(torch, "accelerator", None), "device_index", contextlib.nullcontext)
    _supply(module, functions, patch)


@fix(
    "plugin-integer-histogram",
    "torch",
    prevents="errors",
    symptom="Mixture-of-experts models raise: they count tokens with an integer histc, which is missing.",
    upstream="https://github.com/huggingface/transformers/blob/main/src/transformers/integrations/moe.py",
    when=[PLUGIN],
)
def count_integers_as_floats(torch: Any, backend: Backend, patch: Patcher) -> None:
    device_type = imported_plugin().device_type

    @patch.around(torch, "histc")
    def histc(original: Original, input: Any, bins: int = 100, min: Any = 0, max: Any = 0, **out: Any) -> Any:
        is_on_device = isinstance(input, torch.Tensor) and input.device.type == device_type
        if not is_on_device or input.is_floating_point() or out.get("out") is not None:
            return original(input, bins, min, max, **out)
        is_exact = -_EXACT_IN_FLOAT32 < min < max < _EXACT_IN_FLOAT32 and input.numel() < _EXACT_IN_FLOAT32
        floats = input.float() if is_exact else input.cpu().double()
        return original(floats, bins, min, max).to(input.dtype).to(input.device)


def _supply(module: Any, functions: dict[str, object], patch: Patcher) -> None:
    missing = [name for name in functions if not hasattr(module, name)]
    if not missing:
        raise NotNeeded(f"the plug-in has {', '.join(functions)}")
    for name in missing:
        patch.set(module, name, functions[name])


def _set_each_state(module: Any, states: list[Any]) -> None:
    for card, state in enumerate(states):
        module.set_rng_state(state, card)
