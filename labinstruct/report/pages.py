"""Write HTML pages, each with a record of what made it. Every value is escaped."""

import html
import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Any

import jinja2

from labinstruct.data.task import Level
from labinstruct.errors import InputError
from labinstruct.files import check_format, write_text
from labinstruct.report.document import Number
from labinstruct.schema import Record, validate

FORMAT = 1
REPORT = "report.html"
TITLE_END = " · labinstruct</title>"
ORIGIN_TAG = re.compile(r'<meta name="labinstruct-origin" content="([^"]*)">')


class PageKind(StrEnum):
    """The first three are pages that lie in the folder whose results they show."""

    RUN = "run"
    AUDIT = "audit"
    EVALUATION = "evaluation"
    ROLLOUTS = "rollouts"
    REPORT = "report"


KIND_NAMES = {
    PageKind.RUN: "a training run's own report",
    PageKind.AUDIT: "an audit's own report",
    PageKind.EVALUATION: "an evaluation's own report",
    PageKind.ROLLOUTS: "a page of rollouts",
    PageKind.REPORT: "a report",
}
FOLDER_MARKERS = {
    PageKind.RUN: "run.json",
    PageKind.AUDIT: "audit.json",
    PageKind.EVALUATION: "scores.json",
}


class PageOrigin(Record):
    """What made a page. The page stores it in a meta tag."""

    format: int = FORMAT
    kind: PageKind
    results: tuple[str, ...] = ()
    fingerprints: tuple[str, ...] = ()
    """One for each result, of what made it and of its scores."""
    level: Level | None = None
    """The level that `report --level` chose."""

    def __str__(self) -> str:
        details = [*self.results, f"--level {self.level}"] if self.level else self.results
        name = KIND_NAMES[self.kind]
        return f"{name} ({', '.join(details)})" if details else name


def kind_of_folder(folder: Path) -> PageKind:
    """Return the kind of the report.html that belongs in a folder."""
    kinds = (kind for kind, marker in FOLDER_MARKERS.items() if (folder / marker).exists())
    return next(kinds, PageKind.REPORT)


def read_page(page: Path) -> str:
    """Return the text of a page that labinstruct wrote, and "" for anything else."""
    text = page.read_text("utf-8", "replace") if page.is_file() else ""
    return text if TITLE_END in text else ""


def stored_origin(page: Path) -> PageOrigin | None:
    if not (tag := ORIGIN_TAG.search(read_page(page))):
        return None
    try:
        origin = validate(PageOrigin, json.loads(html.unescape(tag[1])), page)
    except json.JSONDecodeError:
        raise InputError(f"{page} is damaged. Remove it, or choose another --out.") from None
    check_format(page, origin.format, FORMAT)
    return origin


def refuse_other_page(page: Path, new: PageOrigin) -> None:
    """A page may be replaced only by a page of the same kind and level.

    The results may differ, because a run gains rounds and a report gains or loses models.
    """
    if not page.exists():
        return
    if not read_page(page):
        raise InputError(
            f"{page} exists, and is not a labinstruct report. Move it, or choose another --out."
        )
    if not (old := stored_origin(page)):
        # An older page has no origin, so only its place tells what wrote it.
        kind = kind_of_folder(page.parent) if page.name == REPORT else PageKind.REPORT
        old = new if kind is PageKind.REPORT else PageOrigin(kind=kind)
    if (old.kind, old.level) != (new.kind, new.level):
        raise InputError(
            f"{page} is {old}, and would be replaced by {new}. Move it, or choose another --out."
        )


def write_page(page: Path, template: str, origin: PageOrigin, **values: Any) -> None:
    refuse_other_page(page, origin)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("labinstruct.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.tests["number_cell"] = lambda cell: isinstance(cell, Number)
    stored = json.dumps(origin.model_dump())
    write_text(page, pages.get_template(template).render(values, origin=stored))
