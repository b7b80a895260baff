"""Placeholders for FSDP and DTensor, on a torch that was built without torch.distributed.

Libraries import them at the top of a module, to ask whether a model is sharded. On such a build none is.
They stay out of `sys.modules`, so that other code still learns the truth.
"""

from __future__ import annotations

import argparse
import builtins
import functools
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

from ..patching import Patcher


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


TENSOR = SimpleNamespace(DTensor=_Sharded)
_FSDP = SimpleNamespace(FullyShardedDataParallel=_Sharded, FSDPModule=_Sharded)
_PLACEHOLDERS = {
    "torch.distributed.tensor": TENSOR,
    "torch.distributed._tensor": TENSOR,
    "torch.distributed.tensor.experimental": SimpleNamespace(implicit_replication=nullcontext),
    "torch.distributed.fsdp": _FSDP,
    "torch.distributed.fsdp.fully_sharded_data_parallel": _FSDP,
    "torch.distributed.run": SimpleNamespace(get_args_parser=_launch_parser, main=_refuse),
}


def serve_imports(importer: str, patch: Patcher) -> None:
    """To a module and those below it. A finder is not told who imports, and it may be running already."""
    stock = builtins.__import__

    @functools.wraps(stock)
    def serve(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        is_missing = name in _PLACEHOLDERS and fromlist and globals and not level and patch.is_live
        if is_missing and f"{globals.get('__name__')}.".startswith(f"{importer}."):
            return _PLACEHOLDERS[name]
        try:
            return stock(name, globals, locals, fromlist, level)
        except BaseException as error:  # or its traceback would show this function between any two modules
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    patch.set(builtins, "__import__", serve)
