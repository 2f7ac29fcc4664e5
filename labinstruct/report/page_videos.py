"""Keep a page's videos within its folder, so that users can send the folder."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote

from labinstruct.files import remove_leftovers, sampled_digest, staged
from labinstruct.report.pages import read_page, stored_origin

VIDEO_TAG = re.compile(r'<video src="([^"]*)"')


class PageVideos:
    """Videos from outside the page's folder are copied to `<page>_videos/`.

    A copy's name ends with the digest of its contents. That tells our copies from a user's files,
    and a new copy never changes what the earlier page shows.
    """

    def __init__(self, page: Path) -> None:
        self._home = page.parent.resolve()
        self._folder = self._home / f"{page.stem}_videos"
        self._numbered = set() if stored_origin(page) else self._numbered_copies(page)

    def link(self, video: Path, name: str) -> str:
        """Return the video's path relative to the page."""
        video = video.resolve()
        if not video.is_relative_to(self._home):
            copy = self._folder / f"{name}-{sampled_digest(video)}{video.suffix}"
            if not _is_copy(copy):
                with staged(copy) as stage:
                    shutil.copyfile(video, stage)
            video = copy
        return video.relative_to(self._home).as_posix()

    def remove_unused(self) -> None:
        """Remove the copies that no page shows. A page that the user renamed keeps its videos."""
        if not self._folder.is_dir():
            return
        remove_leftovers(self._folder)
        used = {video for page in self._home.glob("*.[hH][tT][mM]*") for video in self._links(page)}
        for copy in {*filter(_is_copy, self._folder.iterdir()), *self._numbered} - used:
            copy.unlink()
            for folder in copy.parents:
                if folder == self._home or folder.is_symlink() or any(folder.iterdir()):
                    break
                folder.rmdir()

    def _links(self, page: Path) -> list[Path]:
        return [self._home / unquote(link) for link in VIDEO_TAG.findall(read_page(page))]

    def _numbered_copies(self, page: Path) -> set[Path]:
        """An older page has a numbered folder for each model, and for each that it once showed."""
        folders = [folder for folder in self._folder.glob("*/") if folder.name.isdecimal()]
        links = self._links(page)
        names = {link.relative_to(f) for link in links for f in folders if f in link.parents}
        return {
            file
            for folder in folders
            for file in folder.rglob("*")
            if file.relative_to(folder) in names
        }


def _is_copy(file: Path) -> bool:
    return file.is_file() and file.stem.endswith(f"-{sampled_digest(file)}")
