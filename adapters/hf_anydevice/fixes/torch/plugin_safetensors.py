"""safetensors reads onto a closed list of devices."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Patcher, fix
from .._conditions import PLUGIN, imported_plugin

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "plugin-safetensors",
    "safetensors",
    prevents="errors",
    symptom='Loading safetensors onto the device, as load_state does, raises "device is invalid".',
    upstream="https://github.com/huggingface/safetensors/blob/main/bindings/python/src/lib.rs",
    when=[PLUGIN],
)
def read_through_the_cpu(safetensors: Any, backend: Backend, patch: Patcher) -> None:
    plugin = imported_plugin()
    original = safetensors.safe_open
    try:
        original("", "pt", plugin.device_type)
    except OSError:
        raise NotNeeded(f"safetensors knows the device {plugin.device_type}") from None
    except safetensors.SafetensorError:
        pass

    class SafeOpen(type):
        """Keeps `safe_open` a class, since it is used in annotations and `isinstance`."""

        def __call__(
            cls, filename: Any, framework: str, device: Any = "cpu", *rest: Any, **options: Any
        ) -> Any:
            if patch.is_live and not isinstance(device, int) and plugin.owns(device):
                return _File(original(filename, framework, "cpu", *rest, **options), device)
            return original(filename, framework, device, *rest, **options)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original | _File)

    replacement = SafeOpen("safe_open", (), {"__module__": "safetensors", "__doc__": original.__doc__})
    patch.set(safetensors, "safe_open", replacement)
    patch.swaps.append((original, replacement))


class _Moving:
    """Stands for something opened on the CPU, whose tensors are to arrive on the device."""

    def __init__(self, opened: Any, device: Any) -> None:
        self._opened = opened
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)


class _Slice(_Moving):
    def __getitem__(self, index: Any) -> Any:
        return self._opened[index].to(self._device)


class _File(_Moving):
    def __enter__(self) -> _File:
        self._opened.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._opened.__exit__(*error)

    def get_tensor(self, name: str) -> Any:
        return self._opened.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._opened.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._opened.get_slice(name), self._device)
