"""Match the files in source_videos/ to their sources, by our names and by downloaders' names."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath

from labinstruct.data.addresses import BILIBILI_ID, VIDEO_SUFFIXES, Address
from labinstruct.data.groups import source_name

# yt-dlp ends a name with [BV1Ns411M7zf_p2]. Other downloaders write the part as P2 or P02.
PART_AFTER_ID = re.compile(r"[ _-]*p=?(\d+)", re.IGNORECASE)
PART = re.compile(r"(?<![a-z\d])p(\d+)(?![a-z\d])", re.IGNORECASE)
# A long video may be downloaded in pieces, which are numbered after its id and part.
PIECE = re.compile(r"(_p\d+)?_\d+\]")
YOUTUBE_ID = re.compile(r"(?<![a-z\d])(?=([\w-]{11})(?![a-z\d]))", re.IGNORECASE | re.ASCII)
# The id that a downloader put in brackets. YouTube's could be a word, so it must end the name.
BRACKETED_ID = re.compile(
    rf"[\[【]{BILIBILI_ID}[\w=-]*[\]】](?:[ _-]*\[?[pP]\d+\]?$)?"
    r"|\[[A-Za-z\d_-]{11}\](?=(?:\.f[\w-]+| ?\(\d+\))?$)"
)
UNFINISHED_SUFFIXES = (".part", ".ytdl", ".crdownload", ".download")


@dataclass(frozen=True)
class SourceFiles:
    videos: dict[str, Path]
    """The video of each source that has one."""
    unplaced: dict[Path, str]
    """Every other file, with the reason why it is not used."""


def place_files(folder: Path, sources: Mapping[str, tuple[str, str]]) -> SourceFiles:
    """`sources` gives the URL and the note of each source. Both may be empty."""
    # Unlike Path.rglob, this skips hidden files, and enters a link to a data set's folder.
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    files = sorted(folder / name for name in names if (folder / name).is_file())
    numbered, by_address = defaultdict(list), defaultdict(list)
    for file in files:
        if file.suffix.lower() in VIDEO_SUFFIXES:
            if file.parent == folder and (name := source_name(file.stem.strip())) in sources:
                numbered[name].append(file)
            else:
                for key in _keys_of_file(file.relative_to(folder)):
                    by_address[key].append(file)

    addresses = {name: Address.of(url, note) for name, (url, note) in sources.items()}
    parts = Counter(address.location.partition("?")[0] for address in set(addresses.values()))
    videos: dict[str, Path] = {}
    spare: dict[Path, str] = {}
    for name, address in addresses.items():
        found = by_address[address.file or address.location]
        if address.file:
            found = [f for f in found if _is_at(f.relative_to(folder), sources[name][1], address)]
        # A name without a part could be any part, if several parts of its video are listed.
        page = address.location.removesuffix("?p=1")
        if page != address.location and parts[page] == 1:
            found = found + by_address[page]
        # Of a download whose video and audio were not merged, the larger file is the video.
        ranked = [
            *sorted(numbered[name], key=lambda file: VIDEO_SUFFIXES.index(file.suffix.lower())),
            *sorted(found, key=lambda file: -file.stat().st_size),
        ]
        if ranked:
            videos[name] = ranked[0]
            spare |= dict.fromkeys(ranked[1:], f"{ranked[0].name} is used for source {name}")
    used = set(videos.values())
    return SourceFiles(videos, {f: spare.get(f) or _why_not(f) for f in files if f not in used})


def _keys_of_file(file: PurePath) -> Iterator[str]:
    """What the file's name may stand for, in the form of an address's location or file."""
    yield Address.of("", file.as_posix()).file
    # A title may hold anything, such as "p53", "P2 of 3" or the id of another video.
    name = [file.stem, *BRACKETED_ID.findall(file.stem)][-1]
    for found in YOUTUBE_ID.finditer(name):
        yield f"youtu.be/{found[1]}"
    for found in re.finditer(BILIBILI_ID, name):
        before, after = name[: found.start()], name[found.end() :]
        if PIECE.match(after):
            continue
        page = f"bilibili.com/{found[0]}"
        part = PART_AFTER_ID.match(after) or PART.search(f"{before} {after}")
        yield f"{page}?p={int(part[1])}" if part else page


def _is_at(file: PurePath, note: str, address: Address) -> bool:
    """A data set may use a name such as 2465/clip_5.mp4 in several folders, so they must agree."""
    if "/" not in address.file:
        return True
    ours = [name.casefold() for name in file.parent.parts]
    listed = PurePosixPath(note.strip().replace("\\", "/").casefold()).parent.parts
    # The data set's top folder may have been renamed.
    below_top = listed[1:] or listed
    return all(a == b for a, b in zip(reversed(ours), reversed(below_top), strict=False))


def _why_not(file: Path) -> str:
    if file.suffix.lower() in UNFINISHED_SUFFIXES:
        return "its download is unfinished"
    if file.suffix.lower() not in VIDEO_SUFFIXES:
        return "its ending is not that of a video"
    if re.search(BILIBILI_ID, file.stem):
        return "its name does not give both the id and the part of a listed Bilibili video"
    return "it does not have the number, the id or the path of a listed source"
