"""Writes docs/fixes.md from the registry: `make docs`."""

from __future__ import annotations

import re
from pathlib import Path

from hf_anydevice._catalogue import catalogue

PAGE = Path(__file__).resolve().parent.parent / "docs" / "fixes.md"
INTRODUCTION = """\
# The fixes

<!-- Written by `make docs` from the fixes themselves. Edit those, not this page. -->

A fix is on for the devices and versions below, and does nothing elsewhere. `hf-anydevice fixes` shows what
applies to your machine, and `HF_ANYDEVICE_SKIP=name` leaves one out. What stays unmended is in
[limits](limits.md).
"""


def render() -> str:
    sections: dict[str, list[str]] = {}
    for fix in sorted(catalogue(), key=lambda fix: fix.name):
        folder = fix.repair.__module__.split(".")[2]
        number = re.search(r"/(?:issues|pull)/(\d+)$", fix.upstream)
        link = f"[{f'#{number[1]}' if number else 'source'}]({fix.upstream})"
        cells = (f"`{fix.name}`", fix.symptom, fix.devices, fix.versions, link)
        sections.setdefault(folder, []).append(f"| {' | '.join(cells)} |\n")
    header = "| Fix | Without it | Devices | Versions | Upstream |\n| --- | --- | --- | --- | --- |\n"
    tables = [f"\n## {folder}\n\n{header}{''.join(rows)}" for folder, rows in sorted(sections.items())]
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
