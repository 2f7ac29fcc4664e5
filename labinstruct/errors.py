"""The errors that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_PROBLEMS_SHOWN = 20
MAKE_ROOM = "Make room on the disk, and run the same command again."


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names it and says what to do."""


class RunStopped(RuntimeError):
    """Going on would give wrong numbers or waste compute. What was saved is intact."""


class Problems:
    """Collects errors in the input, so that all of them are reported at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.messages += str(error).splitlines()

    def raise_if_any(self) -> None:
        if self.messages:
            lines = self.messages[:MAX_PROBLEMS_SHOWN]
            if rest := len(self.messages) - len(lines):
                lines.append(f"There are {rest} more problems.")
            raise InputError("\n".join(lines))


def require_within(flag: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise InputError(f"{flag} is {value:g}. Use {least:,} to {most:,}.")
