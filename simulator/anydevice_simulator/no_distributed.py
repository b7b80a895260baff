"""Makes torch a build without torch.distributed (`USE_DISTRIBUTED=0`), as AMD's for Windows is.

Such a build has all of torch's Python files. It lacks the four functions that make their bindings
(torch/csrc/Module.cpp), and the collective operators. The Python files see that, and do the rest.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from .errors import SimulatorError

_BINDINGS = ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init")
_OPERATORS = ("c10d::", "_c10d_functional::", "_c10d_functional_autograd::", "_dtensor::", "symm_mem::")


class _BeforeDistributed:
    """A finder that finds nothing. It is asked between the loading of torch's C++ and its first use."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "torch.distributed" and hasattr(compiled := sys.modules["torch._C"], _BINDINGS[0]):
            _leave_out(compiled)


def prepare() -> None:
    if _BeforeDistributed not in sys.meta_path:
        sys.meta_path.insert(0, _BeforeDistributed)


def finish() -> None:
    import torch

    if torch.distributed.is_available():
        raise SimulatorError("distributed=0 came too late. Set HF_ANYDEVICE_SIMULATE before Python starts.")

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> None:
            return None

    # This build's C++ asks whether a subclass is DTensor, which the real one's does not. It looks the class
    # up only once, so it is shown one that has no instances.
    stand_in: Any = ModuleType("torch.distributed.tensor")
    stand_in.DTensor = type("DTensor", (), {})
    sys.modules[stand_in.__name__] = stand_in
    try:
        torch.ops.aten._assert_async(torch.ones(1).as_subclass(Subclass))
    finally:
        del sys.modules[stand_in.__name__]


def _leave_out(compiled: Any) -> None:
    for name in _BINDINGS:
        vars(compiled).pop(name, None)
    find_operator = compiled._jit_get_operation
    compiled._jit_get_operation = lambda name: (
        (None, None) if name.startswith(_OPERATORS) else find_operator(name)
    )
    compiled._has_distributed = lambda: False
