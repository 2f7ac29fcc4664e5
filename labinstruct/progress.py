"""Progress goes to standard error, so that standard output holds results alone."""

from collections.abc import Iterable
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """One line, with no character that a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Show a bar on a terminal, and nothing in a log file."""
    return rich.progress.track(
        items, description, total, console=console, transient=True, disable=not console.is_terminal
    )
