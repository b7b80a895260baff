"""trl on a torch that was built without torch.distributed.

Its modules import FSDP and DTensor at their top, to ask whether a model is sharded. On such a build none is.
Only trl is given the placeholders: they stay out of `sys.modules`, so that other code still learns the truth.
"""

from __future__ import annotations

import argparse
import builtins
from contextlib import nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from ...patching import Patcher, fix
from .._conditions import NO_DISTRIBUTED

if TYPE_CHECKING:
    from ...backends import Backend


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise RuntimeError(
        "This torch was built without torch.distributed, so it cannot shard a model or train in several "
        "processes. Train on one card, and hide any other with HIP_VISIBLE_DEVICES."
    )


class _Sharded:
    """Nothing is an instance of it."""

    __new__ = _refuse


def _launch_parser() -> argparse.ArgumentParser:
    """`trl sft` starts one process by itself, and leaves options that torchrun lacks to accelerate."""
    parser = argparse.ArgumentParser()
    parser.add_argument("training_script")
    return parser


_TENSOR = SimpleNamespace(DTensor=_Sharded)
_FSDP = SimpleNamespace(FullyShardedDataParallel=_Sharded, FSDPModule=_Sharded)
_PLACEHOLDERS = {
    "torch.distributed.tensor": _TENSOR,
    "torch.distributed._tensor": _TENSOR,
    "torch.distributed.tensor.experimental": SimpleNamespace(implicit_replication=nullcontext),
    "torch.distributed.fsdp": _FSDP,
    "torch.distributed.fsdp.fully_sharded_data_parallel": _FSDP,
    "torch.distributed.run": SimpleNamespace(get_args_parser=_launch_parser, main=_refuse),
}


class _With:
    """A module with further names."""

    def __init__(self, module: object, **names: object) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@fix(
    "trl-without-distributed",
    "trl",
    "trl.trainer.*",
    prevents="errors",
    symptom="trl's trainers cannot be imported, and `trl sft` does not start.",
    upstream="https://github.com/huggingface/trl/blob/main/trl/models/utils.py",
    when=[NO_DISTRIBUTED],
)
def without_distributed(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ == "trl":
        _serve_imports(patch)
    elif module.__name__ == "trl.trainer.distillation_trainer":  # it names DTensor without importing it
        torch = module.torch
        patch.set(module, "torch", _With(torch, distributed=_With(torch.distributed, tensor=_TENSOR)))


def _serve_imports(patch: Patcher) -> None:
    """A finder would not do: it is not told who imports, and trl's module may be running already."""
    stock = builtins.__import__

    def serve(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if name in _PLACEHOLDERS and fromlist and globals and not level and patch.is_live:
            importer = globals.get("__package__") or ""
            if importer.partition(".")[0] == "trl":
                return _PLACEHOLDERS[name]
        try:
            return stock(name, globals, locals, fromlist, level)
        except BaseException as error:  # or its traceback would show this function between any two modules
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    patch.set(builtins, "__import__", serve)
