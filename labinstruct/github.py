"""Download a public file from GitHub, or from the mirror that the environment names."""

import os

from labinstruct.errors import InputError
from labinstruct.liveness import waiting

MIRROR = "LABINSTRUCT_GITHUB_URL"
MAX_BYTES = 256 * 2**20
TIMEOUT_SECONDS = 30


def address_of(path: str) -> str:
    return f"https://github.com/{path}"


def download(path: str) -> bytes:
    """`path` is the address after the host. The error's message is the bare reason."""
    import httpx2
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        raise InputError("HF_HUB_OFFLINE is set")
    mirror = os.environ.get(MIRROR)
    url, content = f"{mirror.rstrip('/')}/{path}" if mirror else address_of(path), bytearray()
    try:
        with (
            waiting(),
            httpx2.stream("GET", url, follow_redirects=True, timeout=TIMEOUT_SECONDS) as response,
        ):
            if not response.is_success:
                raise InputError(f"HTTP {response.status_code}")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_BYTES:
                    raise InputError(f"it is over the limit of {MAX_BYTES >> 20} MB")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise InputError(f"{type(error).__name__}: {error}") from None
    return bytes(content)
