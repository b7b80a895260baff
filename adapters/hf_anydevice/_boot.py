"""Runs whenever Python starts: watches imports, and loads nothing else until torch arrives."""

import os
import sys

from ._libraries import MENDED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from ._activation import Activation

# These are watched from the start, because each is already running when it imports torch.
_LIBRARIES = frozenset(MENDED) - {"torch"}
# It imports torch, and until it has finished it cannot be asked for the device.
_BACKENDS = "hf_anydevice.backends"

# Further modules to report, beside those above.
watched = {_BACKENDS}
# Watched modules whose code is still running, and so not yet fit to be patched.
loading: set[str] = set()
_activations: "list[Activation]" = []


def start() -> None:
    if _Watcher in sys.meta_path:
        return
    sys.meta_path.insert(0, _Watcher)
    if profile := _simulated_profile():
        import anydevice_simulator

        try:  # noqa: SIM105
            anydevice_simulator.prepare(profile)
        except anydevice_simulator.SimulatorError:
            pass  # told at `import torch`: a program without torch must not be disturbed


def activation() -> "Activation":
    if not _activations:
        from ._activation import Activation

        _activations.append(Activation(is_imported, _watch))
    return _activations[0]  # the same for two threads that each made one


def is_imported(name: str) -> bool:
    return sys.modules.get(name) is not None and name not in loading


def _is_watched(name: str) -> bool:
    package, dot, _ = name.partition(".")
    # By custom a device plug-in has "torch" in its name.
    return package in _LIBRARIES or name in watched or (not dot and "torch" in name)


def _watch(names: "Iterable[str]") -> None:
    for name in names:
        if not _is_watched(name):
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if spec is not None and getattr(spec, "_initializing", False):
                _report_when_done(spec)
        watched.add(name)


def _report_when_done(spec: "ModuleSpec") -> None:
    """The module began before we watched it. We learn of its end when Python clears `_initializing`."""
    own_class = type(spec)

    def finish(spec: "ModuleSpec", is_running: bool) -> None:
        spec.__class__ = own_class
        vars(spec)["_initializing"] = is_running
        loading.discard(spec.name)
        if is_imported(spec.name):
            activation().on_import(spec.name)

    loading.add(spec.name)
    spec.__class__ = type(
        own_class.__name__, (own_class,), {"_initializing": property(lambda _: True, finish)}
    )


class _Watcher:
    """A finder that finds nothing itself: it wraps the loader that the other finders choose."""

    _searching: set[str] = set()  # noqa: RUF012

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name == "flash_attn" and os.environ.get("HF_ANYDEVICE_REDIRECT"):
            _import_torch()  # which starts the redirect, whose finder stands behind this one
        # Other import hooks delegate as this one does, and would come back here for ever.
        if not _is_watched(name) or name in cls._searching:
            return None
        cls._searching.add(name)
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _ReportingLoader(spec)  # type: ignore[assignment]
                    return spec
        finally:
            cls._searching.discard(name)
        return None


class _ReportingLoader:
    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Loader = spec.loader  # type: ignore[assignment]

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        loading.add(name)
        try:
            if is_imported(_BACKENDS):
                sys.modules[_BACKENDS].refuse_second_plugin(name)
            self._loader.exec_module(module)
            if name == "torch":
                _start_simulator()
        finally:
            loading.discard(name)
        if is_imported("torch") and _BACKENDS not in loading:
            activation().on_import(name)


def _import_torch() -> None:
    import importlib.util

    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")


def _simulated_profile() -> str:
    return os.environ.get("HF_ANYDEVICE_SIMULATE", "").strip()


def _start_simulator() -> None:
    if not (profile := _simulated_profile()):
        return
    import anydevice_simulator

    try:
        anydevice_simulator.prepare(profile)
        anydevice_simulator.install(profile)
    except anydevice_simulator.SimulatorError as error:
        # Going on would run on the CPU and pass for a run on the device.
        from ._installer import install_line

        remedy = f" Type: {install_line(*error.needs)}" if error.needs else ""
        print(f"hf-anydevice: {error}{remedy}", file=sys.stderr)
        raise SystemExit(2) from None
