"""AMD's cards as the kernel lists them, and which of them a process gets to see."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..machine import Machine
from ..packages import TorchSource

_NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"
_INTEGRATED = ("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx115")
# AMD's own builds. They have code for more cards than pytorch.org's, and fetch only what is asked for.
_AMD_INDEX = "https://stable.repo.amd.com/rocm/whl-next/"
VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


@dataclass(frozen=True)
class Card:
    # The card's real gfx target, whatever an override says. It is empty if the kernel is too old to tell.
    target: str
    node: int
    render_file: str
    unique_id: int

    @property
    def is_integrated(self) -> bool:
        return self.target.startswith(_INTEGRATED)


def target_name(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def cards_of(machine: Machine) -> list[Card]:
    cards = []
    for folder in machine.find(f"{_NODES}/[0-9]*"):
        lines = re.findall(r"^(\w+) +(\d+)\s*$", machine.read(f"{folder}/properties"), re.MULTILINE)
        properties = {name: int(number) for name, number in lines}
        if properties.get("simd_count") and machine.read(f"{folder}/gpu_id") != "0":
            version = properties.get("gfx_target_version", 0)
            cards.append(
                Card(
                    target_name(version // 10000, version // 100 % 100, version % 100) if version else "",
                    int(folder.rpartition("/")[2]),
                    f"/dev/dri/renderD{properties.get('drm_render_minor')}",
                    properties.get("unique_id", 0),
                )
            )
    return sorted(cards, key=lambda card: card.node)


def offered_to_hip(cards: Sequence[Card]) -> list[Card]:
    """The cards that HIP_VISIBLE_DEVICES counts from."""
    return _select(cards, "ROCR_VISIBLE_DEVICES")


def visible(cards: Sequence[Card]) -> list[Card]:
    variable = next((name for name in VISIBILITY[1:] if name in os.environ), VISIBILITY[1])
    return _select(offered_to_hip(cards), variable)


def torch_with_code_for(targets: Sequence[str]) -> TorchSource:
    extras = ",".join(f"device-{target}" for target in dict.fromkeys(targets) if target) or "device-all"
    return TorchSource(f"torch[{extras}]", _AMD_INDEX)


def _select(cards: Sequence[Card], variable: str) -> list[Card]:
    if variable not in os.environ:
        return list(cards)
    by_name = {str(index): card for index, card in enumerate(cards)}
    by_name |= {f"gpu-{card.unique_id:016x}": card for card in cards}
    chosen = []
    for entry in os.environ[variable].lower().split(","):
        if entry.strip() not in by_name:
            break  # as the runtime does: the list ends at its first bad entry
        chosen.append(by_name[entry.strip()])
    return chosen
