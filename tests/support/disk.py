import errno
from pathlib import Path


def fill_disk(monkeypatch, folder):
    """Make every later write to a folder fail as on a full disk, where the error has no path."""
    write_bytes = Path.write_bytes

    def write(path, data):
        if path.is_relative_to(folder):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", write)
