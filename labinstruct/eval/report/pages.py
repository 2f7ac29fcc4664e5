"""Render the HTML templates. Every value is escaped."""

from pathlib import Path
from typing import Any

import jinja2

from labinstruct.errors import InputError
from labinstruct.eval.report.document import Number
from labinstruct.files import write_text

MARK = b"labinstruct</title>"
"""The end of the title of every page that labinstruct writes."""


def refuse_other_page(page: Path) -> None:
    if page.exists() and MARK not in page.read_bytes():
        raise InputError(f"{page} exists, and is not a labinstruct report. Choose another --out.")


def write_page(page: Path, template: str, **values: Any) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("labinstruct.eval.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.tests["number_cell"] = lambda cell: isinstance(cell, Number)
    write_text(page, pages.get_template(template).render(values))
