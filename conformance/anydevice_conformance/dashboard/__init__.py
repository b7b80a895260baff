"""The dashboard: one HTML file that holds its data, so that it opens from disk."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import jinja2

from .. import files, totals
from ..results import Result
from .columns import columns_of
from .page_data import page_data


def write(results: Iterable[Result], folder: Path, from_one_machine: bool = False) -> Path:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters["figure"] = "{:,}".format
    columns = columns_of(results, from_one_machine)
    page = templates.get_template("index.html.jinja").render(
        columns=columns, data=page_data(columns), totals=totals
    )
    files.write_atomically(folder / "index.html", page.encode())
    return folder / "index.html"
