"""Progress and log messages go to standard error, so that standard output holds only results."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Print through the console, so that a message does not break a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno > logging.INFO else ""
        console.print(printable_lines(self.format(record)), style=style)


@contextmanager
def logging_to_console(debug: bool = False) -> Iterator[None]:
    logger, handler = logging.getLogger("labinstruct"), _ConsoleHandler()
    if debug:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False  # a library may have given the root logger a handler
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def default_logging() -> Iterator[None]:
    """Log to the console, unless the calling program has set up logging itself."""
    if logging.getLogger("labinstruct").hasHandlers():
        yield
    else:
        with logging_to_console():
            yield


def printable(text: str) -> str:
    """Return the text as one line, with spaces in place of control characters."""
    return "".join(char if char.isprintable() else " " for char in text)


def printable_lines(text: str) -> str:
    """Replace control characters by spaces, but keep the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Show a progress bar on a terminal, and nothing in a log file."""
    is_shown = console.is_terminal and os.environ.get("RANK", "0") == "0"
    return rich.progress.track(
        items, description, total, console=console, transient=True, disable=not is_shown
    )
