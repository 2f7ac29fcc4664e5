"""Flags for the keys of a user's objective, which are unknown when the command line is parsed."""

import json
from collections.abc import Sequence
from contextlib import suppress

from labinstruct.errors import InputError

FLAG = "--objective"


def gather_own_keys(arguments: Sequence[str]) -> list[str]:
    """Turn every `--objective.KEY VALUE` into one flag that holds them all as JSON."""
    others, keys, words = [], {}, iter(arguments)
    for word in words:
        if not word.startswith(f"{FLAG}."):
            others.append(word)
            continue
        name, has_value, value = word.partition("=")
        if not has_value and (value := next(words, "--")).startswith("--"):
            raise InputError(f"{name} needs a value.")
        keys[name.removeprefix("--")] = value
    return [*others, f"{FLAG}={json.dumps(keys)}"] if keys else others


def spread_own_keys(flags: dict[str, str]) -> dict[str, str]:
    """Return the flags by dotted key, with each of the gathered ones by itself."""
    text = flags.get("objective", "{}")
    with suppress(ValueError, TypeError):
        keys: dict[str, str] = json.loads(text)
        return {key: value for key, value in flags.items() if key != "objective"} | keys
    raise InputError(
        f"{FLAG} is {text!r}. Choose an objective with --train.objective, and give a key of your "
        f"own objective as {FLAG}.KEY VALUE."
    )
