"""API keys come from the environment only, and never reach a file, a log or a message."""

import os
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from labinstruct.errors import InputError
from labinstruct.files import digest

DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
# A shorter key is a local server's placeholder, and hiding it would garble ordinary words.
MIN_SECRET_LENGTH = 8
THIS_MACHINE = ("127.0.0.1", "::1", "0.0.0.0")


def _is_a_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):  # the message must not quote a key
        raise ValueError("give the variable's name, such as GEMINI_API_KEY, not its value.")
    return name


KeyVariable = Annotated[str, AfterValidator(_is_a_variable_name)]


class ApiKey:
    """The key in an environment variable. `secret` is empty if the variable is not set."""

    def __init__(self, variable: str) -> None:
        self.variable = variable
        self.secret = os.environ.get(variable, "").strip()
        if not (self.secret.isascii() and self.secret.isprintable()):
            raise InputError(f"{variable} holds characters that no key has. Copy the key again.")

    def redact(self, text: str) -> str:
        """Apply this to all text from a server, because some servers quote the key back."""
        if len(self.secret) < MIN_SECRET_LENGTH:
            return text
        return text.replace(self.secret, "<key>")


def is_plain_url(url: str) -> bool:
    """Whether this is an HTTP URL that cannot hold a key. Base URLs are saved and printed."""
    if not url.isprintable() or set(url) & set("@?#<> "):
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def address_of(url: str) -> str:
    """Return one name for all spellings of a plain URL. Some gateways take a key in the path."""
    parts = urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    host = "localhost" if host in THIS_MACHINE else host
    is_usual_port = parts.port in (None, 443 if parts.scheme == "https" else 80)
    path = "/".join(filter(None, parts.path.split("/")))
    path = path if path in ("", "v1") else digest(path)
    return f"{host}/{path}" if is_usual_port else f"{host}:{parts.port}/{path}"
