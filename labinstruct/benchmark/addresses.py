"""Where a video is published, in one spelling."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self
from urllib.parse import parse_qsl, urlencode

from labinstruct.benchmark.sources import VIDEO_SUFFIXES

BILIBILI = re.compile(r"\bBV\w{10}\b")
YOUTUBE = re.compile(r"(?:youtu\.be/|youtube[\w.-]*/(?:.*[?&]v=|embed/|shorts/|live/))([\w-]{11})")
TRACKING = re.compile(r"utm_.*|share.*|si|t|feature|ref")
# FineBio's P02_01_02.mp4 names one video in any folder, and ExpVid's clip_5.mp4 does not.
DIGITS_OF_A_TELLING_NAME = 5


@dataclass(frozen=True)
class Address:
    place: str
    file: str = ""
    """Which video it is, where the place holds many."""

    @classmethod
    def of(cls, url: str, file: str = "") -> Self:
        """`file` may be any remark. It counts only if it is a video's path."""
        page, _, query = url.strip().partition("#")[0].partition("?")
        fields = dict(parse_qsl(query))
        if found := BILIBILI.search(url):
            return cls(f"bilibili.com/{found[0]}?p={fields.get('p', '1')}")
        if found := YOUTUBE.search(url):
            return cls(f"youtu.be/{found[1]}")
        host, slash, path = re.sub(r"(?i)^(\w+://)?(www\.|m\.)?", "", page).partition("/")
        kept = urlencode(sorted(f for f in fields.items() if not TRACKING.fullmatch(f[0])))
        place = (host.casefold() + slash + path).rstrip("/") + f"?{kept}" * bool(kept)
        return cls(place, _file_key(file))

    def is_same(self, other: Self) -> bool:
        if self.place != other.place:
            return False
        if self.file and other.file:
            return self.file == other.file
        return bool(re.match(r"[^/]+\.[^/]+[/?]", self.place))  # not a word such as "own" or "n/a"


def _file_key(written: str) -> str:
    path = PurePosixPath(written.strip().replace("\\", "/").casefold())
    if path.suffix not in VIDEO_SUFFIXES:
        return ""
    is_telling = sum(map(str.isdigit, path.stem)) >= DIGITS_OF_A_TELLING_NAME
    return path.stem if is_telling else f"{path.parent.name}/{path.stem}"
