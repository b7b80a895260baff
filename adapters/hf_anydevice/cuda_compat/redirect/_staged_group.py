"""A process group for devices that have no collectives: gloo, on copies in host memory."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves, tree_map_only

from ...patching import Patcher

NAME = "staged_gloo"
# Each writes its first argument. Several have one name before torch 2.13 and another since.
_COLLECTIVES = {
    **{name: name for name in ("allgather", "allreduce", "allreduce_coalesced", "alltoall", "broadcast")},
    **{name: name for name in ("gather", "recv", "reduce", "reduce_scatter", "scatter", "send")},
    **dict.fromkeys(("_allgather_base", "all_gather_single"), "_allgather_base"),
    **dict.fromkeys(("_reduce_scatter_base", "reduce_scatter_single"), "_reduce_scatter_base"),
    **dict.fromkeys(("alltoall_base", "all_to_all_single"), "alltoall_base"),
}


def register(device_type: str, patch: Patcher) -> str:
    if NAME not in dist.Backend.backend_list:
        defaults = dict(dist.Backend.default_device_backend_map)
        dist.Backend.register_backend(NAME, _StagedGroup, devices=["cpu", device_type])
        patch.on_undo(lambda: dist.Backend.backend_list.remove(NAME))
        # Registering may have made it the device's default, which is not for the redirect to decide.
        for device in dist.Backend.default_device_backend_map.keys() - defaults.keys():
            del dist.Backend.default_device_backend_map[device]
    return NAME


class _StagedGroup(dist.ProcessGroup):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._name = ""

    def getBackendName(self) -> str:
        return NAME

    # torch keeps a group's name in its backends, and this group has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def barrier(self, opts: Any = None) -> Any:
        return self.gloo.barrier()


def _staged(name: str) -> Callable[..., Any]:
    def collective(self: _StagedGroup, written: Any, *more: Any, **options: Any) -> Any:
        on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), (written, *more))
        work = getattr(self.gloo, name)(*on_host, **options)
        if name == "send":
            return work  # waiting here would deadlock two ranks that both send before they receive
        work.wait()
        for tensor, result in zip(tree_leaves(written), tree_leaves(on_host[0]), strict=True):
            if not tensor.is_cpu:
                tensor.detach().copy_(result)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(written)
        return _create_work_from_future(done)

    return collective


for _name, _gloo_name in _COLLECTIVES.items():
    setattr(_StagedGroup, _name, _staged(_gloo_name))
