"""Switches on the table of errata: the faults of real kernels, and their ways round."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Condition, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend


def _devices_with_errata(backend: Backend) -> set[Backend]:
    """A plug-in can be used beside the machine's own GPU."""
    from ... import backends

    return {found for found in (backend, backends.plugin()) if found is not None and found.has_errata}


@fix(
    "kernel-errata",
    "torch",
    "bitsandbytes",
    prevents="wrong results",
    symptom="Some of the device's kernels return wrong numbers with no error, or end the process. "
    "docs/errata.md lists them.",
    upstream="https://github.com/pytorch/pytorch/labels/module%3A%20correctness%20%28silent%29",
    when=[
        Condition(lambda backend: bool(_devices_with_errata(backend)), "no erratum is known of this device")
    ],
    after=["bitsandbytes-without-binary"],
)
def kernel_errata(module: Any, backend: Backend, patch: Patcher) -> None:
    from ...errata import switch

    for device in _devices_with_errata(backend):
        if module.__name__ == "torch":
            switch.turn_on(device, patch)
        else:
            switch.notice_new_operators(device)
