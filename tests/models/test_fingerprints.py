import hashlib
import os
import shutil
import subprocess
import sys

import platformdirs
import pytest

from labinstruct import fingerprints
from labinstruct.errors import InputError

LARGE = fingerprints.LARGE_BYTES + 1
# Prints the file's fingerprint, and how often this process opened the file.
READER = """
import sys
from pathlib import Path
from labinstruct import fingerprints
opened = []
sys.addaudithook(lambda event, of: event == "open" and opened.append(str(of[0])))
print(fingerprints.of_file(Path(sys.argv[1])), opened.count(sys.argv[1]))
"""


@pytest.fixture
def weights(tmp_path):
    (path := tmp_path / "weights.bin").write_bytes(bytes(LARGE))
    return path


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def test_a_large_file_changed_in_place_is_not_believed_even_with_its_time_restored(weights):
    for offset in (LARGE // 7, LARGE // 3):
        before, times = fingerprints.of_file(weights), weights.stat()
        with weights.open("r+b") as file:
            file.seek(offset)
            file.write(b"x")
        os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert before != fingerprints.of_file(weights) == sha256(weights)


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME")
def test_processes_that_start_together_read_a_large_file_once(weights, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "-c", READER, weights]
    readers = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    printed = sorted(reader.communicate()[0].split() for reader in readers)
    assert printed == [[sha256(weights), opened] for opened in "001"]


def test_a_cache_that_cannot_be_written_costs_only_time(weights, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: weights / name)
    assert fingerprints.of_file(weights) == sha256(weights)


def test_a_folder_is_known_by_its_files_names_and_contents_wherever_it_lies(tmp_path):
    (folder := tmp_path / "model" / "part").mkdir(parents=True)
    (folder / "a").write_text("1")
    (folder / "b").write_text("2")
    first = fingerprints.of_folder(folder.parent)

    copy = tmp_path / "copy"
    shutil.copytree(folder, tmp_path / "elsewhere")
    (copy / ".cache").mkdir(parents=True)
    (copy / ".cache" / "download").write_text("today")
    (copy / "part").symlink_to(tmp_path / "elsewhere")
    (copy / "loop").symlink_to(copy)
    assert fingerprints.of_folder(copy) == first

    (folder / "a").rename(folder / "c")
    (copy / "part" / "b").write_text("3")
    assert len({first, fingerprints.of_folder(folder.parent), fingerprints.of_folder(copy)}) == 3


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="gone cannot be read"):
        fingerprints.of_file(tmp_path / "gone")
