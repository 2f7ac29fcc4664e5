import os
import shutil
import subprocess

import pytest

needs_ffmpeg = pytest.mark.skipif(
    not shutil.which("ffmpeg") and not os.environ.get("CI"), reason="needs the ffmpeg program"
)


def ffmpeg(*arguments, stdin=None):
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], input=stdin, check=True)
