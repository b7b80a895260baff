"""Makes transformers and accelerate right on Apple, AMD, Cambricon, OpenCL and Vulkan devices.

Installing is enough. This module is loaded whenever Python starts, so it imports nothing until it is called.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from types import ModuleType

    import torch

    from .diagnose.verifier.report import Report
    from .patching import FixStatus

__version__ = "0.3.0rc1"
__all__ = ["activate", "attention", "deactivate", "device", "register_attention", "status", "verify"]


def activate() -> None:
    """Apply the fixes that this machine needs: now, or when their library is imported."""
    from . import _boot

    _boot.start()
    _boot.activation().activate()


def deactivate() -> None:
    """Put back everything that the fixes replaced, and apply no more of them."""
    from . import _boot

    _boot.activation().deactivate()


def status() -> "list[FixStatus]":
    """Each fix's `name`, its `state` (applied, not needed, waiting, skipped or failed) and the `reason`.

    `tested` is whether the installed torch, transformers and accelerate are within the releases under test.
    """
    from . import _boot

    return _boot.activation().status()


def device() -> "torch.device":
    """This machine's best device."""
    from . import backends

    return backends.best_device()


def verify(*, keep_data: bool = False) -> "AbstractContextManager[Report]":
    """Within it, each new operator call on a device is repeated on the CPU. It ends by printing its report.

    The report's `faults` each have an `operator`, a `file`, a `line`, a `module`, an `error` and a `script`
    that shows the fault. That script makes up its inputs, unless `keep_data` saves the real ones beside it.
    """
    import torch  # noqa: F401  # first, because its import may start the verifier too

    from .diagnose.verifier.session import verifying

    return verifying(keep_data)


def register_attention() -> None:
    """Add `attn_implementation="anydevice"` to transformers, on any machine."""
    from .fixes.transformers._named_attention import register

    register()


def load_ipython_extension(shell: object) -> None:
    """`%load_ext hf_anydevice`: what `hf-anydevice run` does, for this notebook and its children."""
    import os

    os.environ["HF_ANYDEVICE_REDIRECT"] = "1"
    activate()


def unload_ipython_extension(shell: object) -> None:
    """`%unload_ext hf_anydevice` ends the redirect. The fixes stay on."""
    import os

    from . import _boot

    os.environ.pop("HF_ANYDEVICE_REDIRECT", None)
    _boot.activation().follow_redirect()


def __getattr__(name: str) -> "ModuleType":
    if name == "attention":
        import importlib

        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
