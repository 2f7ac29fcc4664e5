"""Write HTML pages, over our own earlier ones and nothing else. Every value is escaped."""

from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from labinstruct.errors import InputError
from labinstruct.eval.summary import Number
from labinstruct.files import write_text
from labinstruct.reward.scoring import closes_gate, is_critical_miss, missed

REPORT = "report.html"
TITLE_END = " · labinstruct</title>"


class Owner(StrEnum):
    """What keeps a report.html in its folder. The value is the file that marks such a folder."""

    RUN = "run.json"
    AUDIT = "audit.json"
    EVALUATION = "scores.json"


def owner_of(folder: Path) -> Owner | None:
    return next((owner for owner in Owner if (folder / owner).exists()), None)


def read_page(page: Path) -> str:
    """Return the text of a page that labinstruct wrote, and "" for anything else."""
    text = page.read_text("utf-8", "replace") if page.is_file() else ""
    return text if TITLE_END in text else ""


def refuse_other_page(page: Path, writer: Owner | None = None) -> None:
    """Refuse a user's file, and the report.html of a folder that is not the `writer`'s."""
    if page.exists() and not read_page(page):
        raise InputError(
            f"{page} exists, and is not a labinstruct report. Move it, or choose another --out."
        )
    if page.name == REPORT and (owner := owner_of(page.parent)) and owner is not writer:
        raise InputError(
            f"{page} is reserved for the {owner.name.lower()}'s own report. Choose another --out."
        )


def write_page(page: Path, template: str, **values: Any) -> None:
    """A command calls `refuse_other_page` before it begins its work."""
    refuse_other_page(page, owner_of(page.parent))
    write_text(page, _templates().get_template(template).render(values))


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("labinstruct.report")
    pages = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.tests["number_cell"] = lambda cell: isinstance(cell, Number)
    pages.tests |= {"closing_a_gate": closes_gate, "critical_miss": is_critical_miss}
    pages.filters |= {"missed": missed, "source": lambda name: loader.get_source(pages, name)[0]}
    pages.globals["zip"] = zip
    return pages
