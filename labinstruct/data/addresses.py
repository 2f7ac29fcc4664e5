"""Normalise the URL of a video, so that different forms of one address compare as equal."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self
from urllib.parse import parse_qsl, urlencode

VIDEO_SUFFIXES = (
    *(".mp4", ".mkv", ".webm", ".mov", ".flv", ".avi", ".m4v", ".ts"),
    *(".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".3gp", ".mxf"),
)
BILIBILI_ID = r"BV[0-9A-Za-z]{10}"
BILIBILI = re.compile(rf"\b{BILIBILI_ID}\b")
YOUTUBE = re.compile(r"(?:youtu\.be/|youtube[\w.-]*/(?:.*[?&]v=|embed/|shorts/|live/))([\w-]{11})")
TRACKING_PARAMETER = re.compile(r"utm_.*|share.*|si|t|feature|ref")
# FineBio's P02_01_02.mp4 identifies a video in any folder, but ExpVid's clip_5.mp4 does not.
MIN_DIGITS_OF_UNIQUE_NAME = 5


@dataclass(frozen=True)
class Address:
    location: str
    """The normalised URL, or the name of a data set."""
    file: str = ""
    """The video's file, if the location holds many videos."""

    @classmethod
    def of(cls, url: str, file: str = "") -> Self:
        """`file` may be any note. It is used only if it is the path of a video."""
        page, _, query = url.strip().partition("#")[0].partition("?")
        fields = dict(parse_qsl(query))
        if found := BILIBILI.search(url):
            return cls(f"bilibili.com/{found[0]}?p={fields.get('p', '1')}")
        if found := YOUTUBE.search(url):
            return cls(f"youtu.be/{found[1]}")
        host, slash, path = re.sub(r"(?i)^(\w+://)?(www\.|m\.)?", "", page).partition("/")
        kept = urlencode(
            sorted(f for f in fields.items() if not TRACKING_PARAMETER.fullmatch(f[0]))
        )
        location = (host.casefold() + slash + path).rstrip("/")
        if kept:
            location += f"?{kept}"
        return cls(location, _file_key(file))

    def is_same(self, other: Self) -> bool:
        if self.location != other.location:
            return False
        if self.file and other.file:
            return self.file == other.file
        # Only a real URL identifies a video. A word such as "own" or "n/a" does not.
        return bool(re.match(r"[^/]+\.[^/]+[/?]", self.location))


def _file_key(written: str) -> str:
    path = PurePosixPath(written.strip().replace("\\", "/").casefold())
    if path.suffix not in VIDEO_SUFFIXES:
        return ""
    is_unique = sum(map(str.isdigit, path.stem)) >= MIN_DIGITS_OF_UNIQUE_NAME
    return path.stem if is_unique else f"{path.parent.name}/{path.stem}"
