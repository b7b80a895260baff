"""The conditions on a device that fixes share. A condition of one fix alone stands beside that fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..patching import Condition, NotNeeded

if TYPE_CHECKING:
    from ..backends import Backend, Generic

_NO_PLUGIN = "no device plug-in that upstream does not know is imported"


def _is_beside_plugin(backend: Backend) -> bool:
    from .. import backends

    return isinstance(backend, backends.Generic) or backends.plugin() is not None


def _has_numbered_cards(backend: Backend) -> bool:
    return backend.is_known_upstream and not backend.shares_host_memory


def _has_its_own_distributed_backend(backend: Backend) -> bool:
    return backend.distributed_backend is not None and not backend.poses_as_cuda


def _lacks_distributed(backend: Backend) -> bool:
    import torch

    return not torch.distributed.is_available()


NO_DISTRIBUTED = Condition(
    _lacks_distributed, "this torch has torch.distributed", "torch was built without torch.distributed"
)
POSES_AS_CUDA = Condition(lambda backend: backend.poses_as_cuda, "only code for CUDA has this gap")
NOT_CUDA = Condition(lambda backend: not backend.poses_as_cuda, "the code for CUDA serves this device")
UNKNOWN_UPSTREAM = Condition(lambda backend: not backend.is_known_upstream, "upstream knows this device")
# The libraries list the devices that they treat like CUDA: those with numbered cards, and their own memory.
NUMBERED_CARDS = Condition(_has_numbered_cards, "another fix serves this device")
ABSENT_FROM_OLD_LISTS = Condition(
    lambda backend: not _has_numbered_cards(backend), "upstream serves this device"
)
HAS_AUTOCAST = Condition(lambda backend: backend.has_autocast, "this device has no autocast")
COMPILES_EACH_SHAPE = Condition(
    lambda backend: backend.compiles_each_shape, "this device compiles no graph for each shape"
)
OWN_DISTRIBUTED_BACKEND = Condition(
    _has_its_own_distributed_backend, "this device serves one process, or spans several as CUDA does"
)
RAISES_ON_MISSING_OPERATORS = Condition(
    lambda backend: backend.raises_on_missing_operators,
    "this runtime has the operators, or runs them on the CPU by itself",
)
# A plug-in can be asked about float64 only by trying, which must wait until a model runs.
LACKS_FLOAT64 = Condition(
    lambda backend: not backend.is_known_upstream or backend.float64() != "true",
    "this device computes in float64",
)
REFUSES_FLOAT64 = Condition(
    lambda backend: backend.is_known_upstream and backend.float64() == "refused",
    "this device accepts float64",
)
# It also holds when another GPU is the one in use: a plug-in changes what torch answers by being imported.
PLUGIN = Condition(_is_beside_plugin, _NO_PLUGIN)


def lacks_sparse(*operators: str) -> Condition:
    return Condition(
        lambda backend: not backend.has_sparse_tensors(*operators),
        "this device computes with sparse tensors",
        "torch lacks the sparse operators",
    )


def imported_plugin() -> Generic:
    from .. import backends

    if (plugin := backends.plugin()) is None:
        raise NotNeeded(_NO_PLUGIN)
    return plugin
