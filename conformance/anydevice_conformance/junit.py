"""Results as JUnit XML, which is red exactly where the exit status is 1."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from . import files
from .results import FAILING, MODES, UNEXPECTED, Result, Status, Test, Verdict

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write(results: Iterable[Result], path: Path) -> None:
    root = Element("testsuites")
    for result in results:
        suite = SubElement(root, "testsuite", name=result.device.label, timestamp=result.started.isoformat())
        suite.extend(_case(test, result.device.label) for test in result.tests)
        suite.set("tests", str(len(result.tests)))
        for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    text = _NOT_XML.sub("\ufffd", tostring(root, encoding="unicode"))
    files.write_atomically(path, f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode())


def _case(test: Test, device: str) -> Element:
    outcome, verdict = test.judged, test.verdict
    case = Element("testcase", classname=f"{device}.{test.suite}", name=test.id, time=str(outcome.seconds))
    first_line = outcome.message.partition("\n")[0]
    if verdict in UNEXPECTED:
        tag = "failure" if outcome.status is Status.FAIL else "error"
        SubElement(case, tag, type=str(outcome.status), message=first_line).text = outcome.message
    elif outcome.status in FAILING:
        SubElement(case, "skipped", message=f"{verdict}: {test.known.reason if test.known else first_line}")
    elif verdict in (Verdict.SKIP, Verdict.NOT_RUN):
        SubElement(case, "skipped", message=first_line or str(verdict))
    statuses = ", ".join(f"{mode}: {getattr(test, mode).status}" for mode in MODES)
    SubElement(case, "system-out").text = f"{verdict} ({statuses})"
    return case
