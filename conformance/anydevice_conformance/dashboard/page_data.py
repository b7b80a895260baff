"""The columns as the page's script reads them: rows of numbers, with each text stored once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hf_anydevice._catalogue import catalogue

from .. import totals
from ..results import FAILING, UNEXPECTED, Status, Test, Verdict
from .columns import Column

_STATUSES = {status: index for index, status in enumerate(Status)}
_GROUPS = {group: index for index, group in enumerate(totals.Group)}
_VERDICTS = {verdict: index for index, verdict in enumerate(Verdict)}


def page_data(columns: Sequence[Column]) -> dict[str, Any]:
    rows = {test.id: test for column in columns for test in column.tests.values()}
    by_suite: dict[str, dict[str, list[str]]] = {}
    for test in rows.values():
        by_suite.setdefault(test.suite, {}).setdefault(test.feature, []).append(test.id)
    features = [
        {"suite": suite, "name": name, "size": len(ids)}
        for suite, groups in by_suite.items()
        for name, ids in groups.items()
    ]
    ids = [test_id for groups in by_suite.values() for group in groups.values() for test_id in group]
    texts, symptoms = {"": 0}, {fix.name: fix.symptom for fix in catalogue()}

    def cell(test: Test | None) -> tuple[int, ...] | None:
        """In the order of the script's constants."""
        if test is None:
            return None
        outcomes = (test.cpu, test.stock, test.patched)
        strings = [outcome.message for outcome in outcomes]
        strings += [", ".join(test.mended_by), test.known.reason if test.known else ""]
        strings += [" ".join(symptoms[name] for name in test.mended_by if name in symptoms)]
        strings += [totals.place_of(test, mode).why for mode in totals.DEVICE_MODES]
        # The garbage collector stops walking a tuple of numbers, and never a list.
        return (
            *(_STATUSES[outcome.counted] for outcome in outcomes),
            _VERDICTS[test.verdict],
            _GROUPS[totals.group_of(test)],
            *(texts.setdefault(string, len(texts)) for string in strings),
        )

    return {
        "statuses": list(Status),
        "failing": sorted(FAILING),
        "verdicts": list(Verdict),
        "unexpected": sorted(UNEXPECTED),
        "groups": [group.value for group in totals.Group],
        "features": features,
        "ids": ids,
        "columns": [
            {
                "name": column.device.name,
                "title": column.title,
                "words": [word.lower() for word in column.words],
                "kind": column.device.kind.label,
                "torch": column.torch,
                "line": column.release_line,
                "command": column.command,
                "cells": [cell(column.tests.get(test_id)) for test_id in ids],
            }
            for column in columns
        ],
        "texts": list(texts),
    }
