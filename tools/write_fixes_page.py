"""Writes docs/fixes.md from the fixes' own declarations: `make docs`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hf_anydevice._catalogue import catalogue
from hf_anydevice.backends import Generic, Mlu, Mps, OpenCl, Rocm, Vulkan
from hf_anydevice.patching.fix import Fix, Range

PAGE = Path(__file__).resolve().parent.parent / "docs" / "fixes.md"
INTRODUCTION = """\
# The fixes

<!-- Written by `make docs` from the fixes themselves. Edit those, not this page. -->

A fix can apply only on the devices and releases that its row names. Even there it stays off if a probe shows
that your machine does not have the gap. `hf-anydevice fixes` shows what applies to your machine, and
`HF_ANYDEVICE_SKIP=name` leaves one out. Each name links to upstream's report or source. What is not mended
is in [limits](limits.md).

A plug-in is a package that adds a device to torch, such as [pytorch_ocl or torchvulkan](opencl-vulkan.md).
"""


class AnyPlugin:
    """A real plug-in is probed for these. The page assumes the answers under which a fix is needed."""

    distributed_backend = None
    has_autocast = raises_on_missing_operators = True
    pins_memory = False


PLUGINS = {
    title: type(title, (AnyPlugin, backend), {"name": name})()
    for title, name, backend in [
        ("OpenCL", "ocl", OpenCl),
        ("Vulkan", "vulkan", Vulkan),
        ("other plug-ins", "other", Generic),
    ]
}
BACKENDS = {"MPS": Mps(), "ROCm": Rocm(), "MLU": Mlu(), **PLUGINS}


def render() -> str:
    sections: dict[str, list[str]] = {}
    for fix in sorted(catalogue(), key=lambda fix: fix.name):
        library = fix.repair.__module__.split(".")[2].replace("_", "-")
        cells = (f"[`{fix.name}`]({fix.upstream})", fix.symptom, devices(fix), releases(fix))
        sections.setdefault(library, []).append(f"| {' | '.join(cells)} |\n")
    header = "| Fix | Without it | Devices | Releases |\n| --- | --- | --- | --- |\n"
    tables = [f"\n## {library}\n\n{header}{''.join(rows)}" for library, rows in sorted(sections.items())]
    return INTRODUCTION + "".join(tables)


def devices(fix: Fix) -> str:
    conditions = [condition for condition in fix.when if not condition.where]
    served = [title for title, backend in BACKENDS.items() if all(one.holds(backend) for one in conditions)]
    listed = "all" if len(served) == len(BACKENDS) else ", ".join(served)
    listed = listed.replace(", ".join(PLUGINS), "plug-ins")
    return ", ".join([listed, *(f"where {condition.where}" for condition in fix.when if condition.where)])


def releases(fix: Fix) -> str:
    parts = [in_words(fix.releases)] if fix.releases else []
    for title, backend in BACKENDS.items():
        if backend.name in fix.releases_on:
            parts.append(f"on {title}, {in_words(fix.releases_on[backend.name])}")
    return "; ".join(parts) or "all"


def in_words(ranges: Sequence[Range]) -> str:
    def bounds(first: str | None, mended: str | None) -> str:
        if first and mended:
            return f"from {first} and before {mended}"
        return f"{first} and later" if first else f"before {mended}"

    return ", with ".join(
        f"{one.package.replace('_', '-')} {bounds(one.first, one.mended)}" for one in ranges
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
