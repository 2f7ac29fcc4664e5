"""Download the official release from the Hugging Face Hub, and arrange it as a data folder."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from labinstruct.benchmark.folder import short_list
from labinstruct.benchmark.sources import ANNOTATIONS, SOURCE_LIST
from labinstruct.errors import InputError
from labinstruct.files import locked, write_bytes, write_json
from labinstruct.schema import Record, read_record

FORMAT = 1
REPOSITORY = "CSU-JPG/LabInstruct"
# A file's name decides its subfolder, whichever folder it is in on the Hub.
SUBFOLDERS = {
    r".+_spec\.json": "specs",
    r".+_qa\.json": "checklists",
    r"\d+\.txt": ANNOTATIONS,
    re.escape(SOURCE_LIST): "",
    r"vlm_judge\.txt": "rules",
    r"ratings\.json": "human_eval",
}
PATTERNS = ["*_spec.json", "*_qa.json", "*ratings.json", "*.txt", f"*{SOURCE_LIST}", "LICENSE"]


class Release(Record):
    """The content of release.json."""

    format: int = FORMAT
    repository: str
    revision: str


def download(out: Path, repository: str, revision: str | None) -> Release:
    """By default, use the revision that `out` already has, or the newest for a new folder."""
    with locked(out):
        return _download(out, repository, revision)


def _download(out: Path, repository: str, revision: str | None) -> Release:
    record = out / "release.json"
    if record.exists():
        earlier = read_record(Release, record, FORMAT)
        revision = revision or (earlier.revision if earlier.repository == repository else None)
    # Use an empty cache: with a filled one, the Hub's client hides a failure to connect.
    with TemporaryDirectory() as cache:
        snapshot = _snapshot(repository, revision, cache)
        files = _files_by_destination(snapshot, repository)

    differing = [
        n for n, data in files.items() if (out / n).exists() and (out / n).read_bytes() != data
    ]
    if differing:
        raise InputError(
            f"{out} holds other versions of {short_list(differing)}. Nothing was changed. "
            "Choose another --out, or remove these files."
        )
    release = Release(repository=repository, revision=snapshot.name)
    for name, data in files.items():
        write_bytes(out / name, data)
    write_json(record, release.model_dump())
    return release


def _snapshot(repository: str, revision: str | None, cache: str) -> Path:
    from httpx2 import HTTPError
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(
            repository,
            repo_type="dataset",
            revision=revision,
            allow_patterns=PATTERNS,
            cache_dir=cache,
        )
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on the Hub, and set HF_TOKEN."
    except errors.RepositoryNotFoundError:
        reason = "there is no such data set, or it is private. Check --repository and HF_TOKEN."
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision}. Check --revision."
    except (OSError, ValueError, HTTPError) as error:
        reason = f"{error.__cause__ or error}\nCheck the network and HF_ENDPOINT, and try again."
    else:
        return Path(folder)
    raise InputError(f"{repository} cannot be downloaded: {reason}")


def _files_by_destination(snapshot: Path, repository: str) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for path in sorted(snapshot.rglob("[!.]*")):
        matches = (
            subfolder for name, subfolder in SUBFOLDERS.items() if re.fullmatch(name, path.name)
        )
        subfolder = "" if path == snapshot / "LICENSE" else next(matches, None)
        if subfolder is None or not path.is_file():
            continue
        data = path.read_bytes()
        if files.setdefault(Path(subfolder, path.name).as_posix(), data) != data:
            raise InputError(
                f"{repository} holds two different files named {path.name}. Download the "
                "data set by hand, and keep one of the two."
            )
    if not any(name.startswith("specs/") for name in files):
        raise InputError(f"{repository} holds no *_spec.json. Check --repository and --revision.")
    return files
