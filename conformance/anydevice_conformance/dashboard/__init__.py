"""The dashboard: one HTML file that holds its data, so that it opens from disk."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import jinja2

from .. import files, totals
from ..results import Kind, Result
from .columns import merge
from .page_data import page_data


def write(results: Iterable[Result], folder: Path) -> Path:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    columns = merge(results)
    page = templates.get_template("index.html.jinja").render(
        columns=columns,
        data=page_data(columns),
        headings=totals.HEADINGS,
        standings=list(totals.Standing),
        any_simulated=any(column.device.kind is Kind.SIMULATED for column in columns),
    )
    files.write_atomically(folder / "index.html", page.encode())
    return folder / "index.html"
