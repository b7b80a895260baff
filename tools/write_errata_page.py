"""Writes the tables of docs/errata.md from the errata themselves: `make docs`."""

from __future__ import annotations

from pathlib import Path

from hf_anydevice.errata.row import Erratum, When
from hf_anydevice.errata.table import ERRATA

PAGE = Path(__file__).resolve().parent.parent / "docs" / "errata.md"
MARK = "<!-- From here on, `make docs` writes this page from the table. Edit the table instead. -->\n"
# For each backend: its title, and the name of its system.
BACKENDS = {
    "mps": ("Apple GPUs", "macOS"),
    "rocm": ("AMD GPUs", "ROCm"),
    "vulkan": ("torchvulkan", ""),
    "ocl": ("pytorch_ocl", ""),
}
MOMENTS = {When.FIRST_USE: "start", When.FIRST_CALL: "call", When.FIRST_TRIGGER: "trigger"}
HEADER = "| Erratum | Fault | Way round | Reported on | Probe |\n| --- | --- | --- | --- | --- |\n"


def render() -> str:
    tables = []
    for backend, (title, _) in BACKENDS.items():
        rows = [row(erratum) for erratum in ERRATA if erratum.backend == backend]
        tables.append(f"\n## {title}: {len(rows)} errata\n\n{HEADER}{''.join(rows)}")
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "".join(tables)


def row(erratum: Erratum) -> str:
    cells = f"[`{erratum.name}`]({erratum.reference})", erratum.fault, erratum.remedy
    return f"| {' | '.join([*cells, reported_on(erratum), probe(erratum)])} |\n"


def reported_on(erratum: Erratum) -> str:
    if (known := erratum.known) is None:
        return "single builds"
    system = BACKENDS[erratum.backend][1]
    parts = in_words("torch", known.torch), in_words(system, known.system), " and ".join(known.chips)
    return "; ".join(filter(None, [*parts, known.platform])) or "any release"


def in_words(name: str, bounds: str) -> str:
    words = bounds.replace(">=", "from ").replace("<", "before ").replace(",", " and ")
    return bounds and f"{name} {words}"


def probe(erratum: Erratum) -> str:
    if erratum.probe is None:
        return "none"
    return MOMENTS[erratum.when] + (", unless reported" if erratum.trusts_reports else "")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
