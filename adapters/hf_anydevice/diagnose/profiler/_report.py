"""The report, as a document and as text."""

from __future__ import annotations

import collections
import dataclasses
import textwrap
from typing import Any

from .._sites import quoted_source, relative
from ._findings import Finding

VERSION = 1
_SHOWN_OF_A_KIND = 3
_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Report:
    # The device type, or "cpu" on a machine that has none.
    device: str
    simulated: bool
    seconds: float
    steps: int
    device_calls: int
    peak_memory: int
    findings: list[Finding]

    def document(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    def text(self, process: str = "") -> str:
        device = f"simulated {self.device}, whose times mean nothing" if self.simulated else self.device
        lines = [
            f"hf-anydevice profile{process}: {self.steps:,} steps in {self.seconds:.1f} s, "
            f"{self.device_calls:,} calls on {device}."
        ]
        if self.device == "cpu":
            lines = [f"hf-anydevice profile{process}: torch finds no device here; see `hf-anydevice doctor`."]
        shown = self._shortlist()
        for rank, finding in enumerate(shown, 1):
            time = "" if finding.seconds is None else f"  ({finding.seconds:.2f} s)"
            lines += ["", f"{rank}. {finding.kind}  {relative(finding.file)}:{finding.line}{time}"]
            lines += [f"   {line}" for line in quoted_source(finding.file, finding.line)]
            for sentence in (finding.summary, finding.remedy):
                lines += textwrap.wrap(sentence, 100, initial_indent="   ", subsequent_indent="   ")
        if len(shown) < len(self.findings):
            lines += ["", f"{len(self.findings) - len(shown)} more; --json FILE writes them all."]
        if not self.findings:
            lines.append("No findings.")
        return "\n".join(lines)

    def _shortlist(self) -> list[Finding]:
        seen: collections.Counter[str] = collections.Counter()
        shortlist = []
        for finding in self.findings:
            seen[finding.kind] += 1
            if seen[finding.kind] <= _SHOWN_OF_A_KIND:
                shortlist.append(finding)
        return shortlist[:_SHOWN]
