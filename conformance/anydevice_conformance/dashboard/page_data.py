"""The columns as the page's script reads them. Each text and each distinct result is stored once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hf_anydevice._catalogue import catalogue

from .. import totals
from ..results import FAILING, UNEXPECTED, Test
from . import topics
from .columns import Column
from .vocabulary import devices_of, vocabulary


def page_data(columns: Sequence[Column]) -> dict[str, Any]:
    tests = list({test.id: test for column in columns for test in column.tests.values()}.values())
    symptoms = {fix.name: fix.symptom for fix in catalogue()}
    texts: dict[str, int] = {}
    cells: dict[tuple[int, ...], int] = {}

    def cell(test: Test | None) -> int:
        fields = _fields(test, symptoms)
        return cells.setdefault(tuple(texts.setdefault(text, len(texts)) for text in fields), len(cells))

    runs = [
        _run(column) | {"cells": [cell(column.tests.get(test.id)) for test in tests]} for column in columns
    ]
    tasks = [topics.task_among(topics.topics_of(topics.plain_name(test))) for test in tests]
    models = [topics.model_of(test) for test in tests]
    features = [f"{test.suite}: {test.feature}" for test in tests]
    return {
        "standings": [standing.value for standing in totals.Standing],
        "failing": sorted(FAILING),
        "unexpected": sorted(UNEXPECTED),
        "ids": [test.id for test in tests],
        "views": {
            "task": _rows([*(task.title for task in topics.TASKS), topics.OTHER], tasks),
            "model": _rows(sorted(set(models), key=lambda name: (name == topics.NO_MODEL, name)), models),
            "suite": _rows(list(dict.fromkeys(features)), features),
        },
        "mainTasks": topics.MAIN_TASKS,
        "runs": runs,
        "cells": list(cells),
        "texts": list(texts),
        **vocabulary(tests, columns),
    }


def _fields(test: Test | None, symptoms: dict[str, str]) -> list[str]:
    """In the order of FIELDS in data.js."""
    if test is None:
        return []
    place, outcomes = totals.place_of(test), (test.cpu, test.stock, test.patched)
    return [
        place.standing.value,
        place.why,
        totals.group_of(test).value,
        test.verdict.value,
        *(outcome.counted.value for outcome in outcomes),
        *(outcome.message for outcome in outcomes),
        ", ".join(test.mended_by),
        " ".join(symptoms[name] for name in test.mended_by if name in symptoms),
        test.known.reason if test.known else "",
        test.doubt,
    ]


def _run(column: Column) -> dict[str, Any]:
    return {
        "id": column.id,
        "name": column.device.name,
        "title": column.title,
        "label": column.label,
        "kind": column.device.kind.label,
        "apart": ", ".join(column.apart),
        "summary": column.summary,
        "devices": devices_of(column),
        "system": column.system,
        "releases": column.releases,
        "isFinished": column.is_finished,
        "command": column.command,
    }


def _rows(names: list[str], name_of_each_test: list[str]) -> dict[str, Any]:
    places = {name: place for place, name in enumerate(names)}
    return {"names": names, "rowOf": [places[name] for name in name_of_each_test]}
