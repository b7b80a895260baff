"""Packages that need an NVIDIA GPU. flash_attn gets a substitute, and the others an error that says why."""

from __future__ import annotations

import atexit
import importlib
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..._messages import NeedsNvidia, warn
from ...patching import Original, Patcher
from .. import packages
from ._callers import called_by_import, packages_in_traceback

if TYPE_CHECKING:
    from ...backends import Backend
    from ._devices import Devices

_KERNEL_PACKAGES = (
    *packages.PACKAGES[1:],
    *("flash_attn_2_cuda", "flash_attn_interface", "flashinfer"),
    *("cupy", "pycuda", "tensorrt", "transformer_engine"),
)
_ADVICE = "Look for an option of the script that uses plain PyTorch instead."
_SIGNS_OF_CUDA = re.compile(r"(?i)lib(cuda|nvidia)|CUDA_HOME|nvcc|active drivers|NVIDIA driver")
_REACHED_CUDA = re.compile(r"from the 'CUDA' backend|not linked with support for cuda|without ATen_cuda")


def why_not_redirected(backend: Backend) -> str:
    return (
        f"this call went to CUDA itself, by a way that hf-anydevice cannot redirect to {backend.name}: "
        "compiled code such as TorchScript or an extension, or an API that only NVIDIA has. "
        "Take the device from a tensor (`x.device`) in this call."
    )


def install(backend: Backend | None, patch: Patcher) -> None:
    atexit.register(_explain_last_error, backend)
    patch.on_undo(lambda: atexit.unregister(_explain_last_error))
    if backend is not None:
        finder = _LastResort(backend)
        sys.meta_path.append(finder)
        patch.on_undo(finder.withdraw)


class _LastResort:
    """An import finder that comes after all the others, so a package that is installed always wins."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._served: list[str] = []

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        is_ours = package == "flash_attn" and (name == package or package in self._served)
        if is_ours and name in packages.modules(package):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        # `find_spec`, with which libraries test for a package, must go on saying no.
        is_hopeless = name in _KERNEL_PACKAGES and not self._backend.poses_as_cuda  # ROCm has its own builds
        if (is_hopeless or package in self._served) and called_by_import():
            raise ModuleNotFoundError(
                f"No module named {name!r}. Its kernels are written for NVIDIA GPUs, so hf-anydevice "
                f"cannot run them on {self._backend.name}. {_ADVICE}",
                name=name,
            )
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._served.append(spec.name)
        return packages.modules("flash_attn")[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        pass

    def withdraw(self) -> None:
        sys.meta_path.remove(self)
        for name in self._served:
            sys.modules.pop(name, None)


def refuse_cuda_sources(extensions: ModuleType, devices: Devices, patch: Patcher) -> None:
    """`torch.utils.cpp_extension` would ask for CUDA_HOME, as if installing the toolkit could help."""

    def refuse(name: str) -> NeedsNvidia:
        return NeedsNvidia(f"{name!r} is a custom CUDA kernel, which cannot run on {devices.type}. {_ADVICE}")

    @patch.around(extensions, "load")
    def load(original: Original, name: str, sources: Any, *arguments: Any, **options: Any) -> Any:
        files = [sources] if isinstance(sources, str) else sources
        if options.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
            raise refuse(name)
        return original(name, sources, *arguments, **options)

    @patch.around(extensions, "load_inline")
    def load_inline(
        original: Original, name: str, cpp_sources: Any, cuda_sources: Any = None, *more: Any, **options: Any
    ) -> Any:
        if cuda_sources or options.get("with_cuda"):
            raise refuse(name)
        return original(name, cpp_sources, cuda_sources, *more, **options)

    @patch.around(extensions, "CUDAExtension")
    def declare(original: Original, name: str, *arguments: Any, **options: Any) -> Any:
        raise refuse(name)


def _explain_last_error(backend: Backend | None) -> None:
    """At exit, adds the cause below a traceback whose own message does not make it clear."""
    error = getattr(sys, "last_value", None)
    if error is None or isinstance(error, NeedsNvidia):
        return
    if backend is None:
        is_about_cuda = "cuda" in str(error).lower() or _SIGNS_OF_CUDA.search(str(error))
        if is_about_cuda and not importlib.import_module("torch").cuda.is_available():
            warn(
                "torch finds no device here to run CUDA code on. `hf-anydevice doctor` says what is missing."
            )
        return
    if not backend.poses_as_cuda and _REACHED_CUDA.search(str(error)):
        warn(why_not_redirected(backend))
        return
    is_from_kernels = not backend.poses_as_cuda and packages_in_traceback(error) & set(_KERNEL_PACKAGES)
    if is_from_kernels or _SIGNS_OF_CUDA.search(str(error)):
        warn(f"this error comes from kernels for NVIDIA GPUs, which cannot run on {backend.name}. {_ADVICE}")
