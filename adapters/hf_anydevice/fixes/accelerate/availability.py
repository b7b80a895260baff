"""Choosing the device and starting processes in accelerate."""

from __future__ import annotations

import pickle
import sys
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import Condition, Original, Patcher, fix
from .._conditions import OWN_DISTRIBUTED_BACKEND, POSES_AS_CUDA

if TYPE_CHECKING:
    from ...backends import Backend

_STATE = "https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/state.py"


@fix(
    "multi-process-launch",
    "accelerate.state",
    prevents="wrong results",
    symptom="Under torchrun each process trains its own copy, or leaves the device idle, with no error.",
    upstream=_STATE,
    when=[
        Condition(
            lambda backend: backend.distributed_backend is None, "this device has a distributed backend"
        )
    ],
)
def multi_process_launch(state: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(state.PartialState, "_prepare_backend")
    def prepare(original: Original, self: Any, cpu: bool = False, *arguments: Any, **options: Any) -> Any:
        chosen, kind = original(self, cpu, *arguments, **options)
        processes = state.get_int_from_env(["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"], 1)
        if cpu or processes < 2 or not backend.is_available():
            return chosen, kind
        cause = f"torch.distributed cannot average gradients on {backend.name}"
        if kind == state.DistributedType.NO:
            raise RuntimeError(
                f"{processes} processes were started, but {cause}, so each would train its own copy. "
                "Start one process, or train on the CPU with `use_cpu=True` or `Accelerator(cpu=True)`."
            )
        if kind == state.DistributedType.MULTI_CPU:
            warn_once(f"{cause}, so these {processes} processes train on the CPU. One process would use it.")
        return chosen, kind


@fix(
    "chosen-distributed-backend",
    "accelerate.state",
    prevents="errors",
    symptom='A distributed backend that the user chose, such as `ddp_backend="gloo"`, is refused.',
    upstream=_STATE,
    when=[OWN_DISTRIBUTED_BACKEND],
    releases={"accelerate": "<1.16"},
)
def chosen_distributed_backend(state: Any, backend: Backend, patch: Patcher) -> None:
    default = backend.distributed_backend
    own_kind = state.DistributedType(f"MULTI_{backend.device_type.upper()}")
    is_available = backend.is_available

    @patch.around(state.PartialState, "_prepare_backend")
    def prepare(
        original: Original,
        self: Any,
        cpu: bool = False,
        sagemaker_dp: bool = False,
        backend: str | None = None,
    ) -> Any:
        chosen, kind = original(self, cpu, sagemaker_dp, backend)
        # MULTI_GPU as well: a broken chain of tests lets a `torch.cuda` that says yes override the device.
        if kind in (own_kind, state.DistributedType.MULTI_GPU) and not sagemaker_dp and is_available():
            return backend or default, own_kind
        return chosen, kind


@fix(
    "notebook-launcher",
    "accelerate.launchers",
    prevents="errors",
    symptom="notebook_launcher forks after the driver has started, and its workers cannot reach the GPU.",
    upstream="https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/launchers.py",
    when=[POSES_AS_CUDA],
    releases={"accelerate": "<1.14"},
)
def notebook_launcher(launchers: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(launchers, "notebook_launcher")
    def launch(original: Original, *arguments: Any, **options: Any) -> Any:
        import torch

        if not torch.distributed.is_available():  # one process needs none
            return original(*arguments, **options)
        from torch.distributed.launcher.api import elastic_launch

        for_this_call = Patcher()

        @for_this_call.around(elastic_launch, "__init__")
        def init(original: Original, self: Any, config: Any, entrypoint: Any, **options: Any) -> None:
            if _can_be_spawned(entrypoint):
                config.start_method = "spawn"
            elif backend.module.is_initialized():
                raise RuntimeError(
                    "The GPU is already in use in this process, so workers cannot be forked, and a new "
                    f"process cannot import {entrypoint!r}. Move the function into a module, or restart the "
                    "notebook and leave the GPU alone until the launch."
                )
            original(self, config, entrypoint, **options)

        try:
            return original(*arguments, **options)
        finally:
            for_this_call.undo()


def _can_be_spawned(function: Any) -> bool:
    # A script without a main guard works when forked, and would run again in each spawned worker.
    if getattr(function, "__module__", None) == "__main__":
        import torch

        if not hasattr(sys.modules["__main__"], "__file__") or not torch.cuda.is_initialized():
            return False
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


@fix(
    "cpu-affinity",
    "accelerate.utils.environment",
    prevents="errors",
    symptom="--enable_cpu_affinity fails, because it asks NVIDIA's library.",
    upstream="https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils/environment.py",
    when=[POSES_AS_CUDA],
    releases={"accelerate": "<1.14"},
)
def cpu_affinity(environment: Any, backend: Backend, patch: Patcher) -> None:
    @patch.around(environment, "override_numa_affinity")
    def skip(original: Original, *arguments: Any, **options: Any) -> None:
        warn_once(f"this accelerate cannot set CPU affinity on {backend.name}. Going on without; 1.14 can.")
