"""The kernels that `from_pretrained` fetches from the Hub for a model's layers, when there is no network."""

from __future__ import annotations

import contextvars
import importlib
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import Original, Patcher, fix
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "hub-kernels-offline",
    "transformers.integrations.hub_kernels",
    prevents="errors",
    symptom="With no network, loading a model raises if the Hub has a kernel for its layers on this device.",
    upstream=f"{SOURCE}/integrations/hub_kernels.py",
    releases={"transformers": ">=5.25", "kernels": ">=0.19"},
)
def offline_kernels(hub_kernels: Any, backend: Backend, patch: Patcher) -> None:
    """transformers asks `kernels` to keep a layer whose kernel cannot load, but only missing files count."""
    layers = importlib.import_module("kernels._internals.layer.layer")
    may_keep_layer = contextvars.ContextVar("may_keep_layer", default=False)
    # Each layer of a model asks, and each failure may have waited for the network.
    failed: set[object] = set()

    @patch.around(layers, "kernelize_layer")
    def _(original: Original, module: Any, **options: Any) -> None:
        token = may_keep_layer.set(layers.KernelizeFallback.CANNOT_LOAD in options["use_fallback"])
        try:
            original(module, **options)
        finally:
            may_keep_layer.reset(token)

    @patch.around(layers, "_get_layer_memoize")
    def _(original: Original, repository: Any, layer_class: type) -> Any:
        if not may_keep_layer.get():
            return original(repository, layer_class)
        if repository not in failed:
            try:
                return original(repository, layer_class)
            except (FileNotFoundError, TypeError):  # it has no build here, or does not suit the layer
                raise
            except Exception as error:  # offline mode, and each way in which a connection fails
                failed.add(repository)
                warn_once(f"{repository} did not load ({error!r:.300}), so the layer keeps its own code.")
        raise FileNotFoundError(str(repository))
