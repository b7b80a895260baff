"""What the verifier found, and what it could not look at."""

from __future__ import annotations

import collections
import dataclasses
import textwrap

from ... import _variables
from .._simulation import is_simulated
from .._sites import quoted_source, relative

_NAMED_OPERATORS = 6


@dataclasses.dataclass
class Fault:
    """The first wrong call of an operator."""

    operator: str
    call: str
    error: str
    file: str
    line: int
    # The library's module and line that made the call, if the user's line did not make it itself.
    inside: str
    module: str
    is_backward: bool
    # What to name in HF_ANYDEVICE_ON_CPU. Empty for a copy, which the CPU cannot do for the device.
    on_cpu: str
    script: str = ""
    wrong_calls: int = 1
    # The start of a row for the table of errata. Empty if the fault may be one that the table has.
    row: str = ""

    def lines(self) -> list[str]:
        where = [f"in {self.module}" * bool(self.module), f"at {self.inside}" * bool(self.inside)]
        sentences = [
            " ".join(filter(None, ["in the backward pass of this line," * self.is_backward, *where])),
            self.call,
            self.error + f". {self.wrong_calls - 1:,} more of its calls were wrong" * (self.wrong_calls > 1),
        ]
        return [
            *quoted_source(self.file, self.line),
            *(line for text in sentences for line in textwrap.wrap(text.rstrip(","), 100)),
            *([f"{relative(self.script)} shows it with torch alone."] if self.script else []),
        ]


@dataclasses.dataclass
class Report:
    devices: set[str] = dataclasses.field(default_factory=set)
    checked: int = 0
    faults: list[Fault] = dataclasses.field(default_factory=list)
    # By reason, and then by operator: how many distinct calls were left out.
    unchecked: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)

    def remedy(self) -> str:
        """The setting that moves the wrong operators to the CPU, along with those that are there already."""
        names = [fault.on_cpu for fault in self.faults if fault.on_cpu]
        operators = dict.fromkeys([*_variables.operators_on_cpu(), *names])
        return f"HF_ANYDEVICE_ON_CPU={','.join(operators)}" if names else ""

    def text(self, process: str = "") -> str:
        title = f"hf-anydevice verify{process and f' ({process})'}:"
        if not self.devices:
            return f"{title} nothing ran on a device, so nothing was checked. See `hf-anydevice doctor`."
        device = "simulated " * is_simulated() + " and ".join(sorted(self.devices))
        count = len(self.faults)
        found = f"{count or 'no'} wrong operator{'s' * (count != 1)}"
        lines = [f"{title} {found} on {device}, in {self.checked:,} distinct calls checked against the CPU."]
        for rank, fault in enumerate(self.faults, 1):
            lines += ["", f"{rank}. {fault.operator}  {relative(fault.file)}:{fault.line}"]
            lines += [f"   {line}" for line in fault.lines()]
        if rows := [line for fault in self.faults for line in fault.row.splitlines()]:
            lines += [
                "",
                "No erratum of hf-anydevice mends this. Please report it, with this start of a row:",
            ]
            lines += [f"   {line}" for line in rows]
        if remedy := self.remedy():
            lines += ["", "To get right numbers, run with", f"   {remedy}"]
        if stuck := [fault.operator for fault in self.faults if not fault.on_cpu]:
            lines += ["", f"The CPU cannot take over {', '.join(stuck)}. Try another release of the runtime."]
        if self.unchecked:
            lines += ["", "Not checked:"]
        for reason, operators in self.unchecked.items():
            names = [name for name, _ in operators.most_common(_NAMED_OPERATORS)]
            more = f" and {len(operators) - len(names)} more" * (len(operators) > len(names))
            text = f"calls that {reason} ({operators.total():,}): {', '.join(names)}{more}"
            lines += textwrap.wrap(text, 100, initial_indent="   ", subsequent_indent="     ")
        return "\n".join(lines)
