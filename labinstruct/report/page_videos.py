"""Keep a page's videos within its folder, so that users can send the folder."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote

from labinstruct.files import remove_leftovers, sampled_digest, staged
from labinstruct.report.pages import read_page

VIDEO_TAG = re.compile(r'<video src="([^"]*)"')


class PageVideos:
    """Videos from outside the page's folder are copied to `<page>_videos/`.

    A copy's name ends with the digest of its contents. That tells our copies from a user's files,
    and a new copy never changes what the earlier page shows.
    """

    def __init__(self, page: Path) -> None:
        self._home = page.parent.resolve()
        self._folder = self._home / f"{page.stem}_videos"

    def link(self, video: Path, name: str) -> str | None:
        """Return the video's path relative to the page, if the video exists."""
        if not video.is_file():
            return None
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
        pages = map(read_page, self._home.glob("*.[hH][tT][mM]*"))
        used = {self._home / unquote(link) for page in pages for link in VIDEO_TAG.findall(page)}
        for copy in {*filter(_is_copy, self._folder.iterdir())} - used:
            copy.unlink()
        if not (self._folder.is_symlink() or any(self._folder.iterdir())):
            self._folder.rmdir()


def _is_copy(file: Path) -> bool:
    return file.is_file() and file.stem.endswith(f"-{sampled_digest(file)}")
