"""Fetch the official release from the Hub, and lay it out as a data folder."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from labinstruct.benchmark.folder import short_list
from labinstruct.benchmark.sources import ANNOTATIONS, LIST
from labinstruct.errors import InputError
from labinstruct.files import require_writable, write_bytes, write_json
from labinstruct.schema import Record, read_record

FORMAT = 1
REPOSITORY = "CSU-JPG/LabInstruct"
# Files are known by their names, wherever they lie on the Hub.
PLACES = {
    r".+_spec\.json": "specs",
    r".+_qa\.json": "checklists",
    r"\d+\.txt": ANNOTATIONS,
    re.escape(LIST): "",
    r"vlm_judge\.txt": "rules",
    r"ratings\.json": "human_eval",
}
PATTERNS = ["*_spec.json", "*_qa.json", "*ratings.json", "*.txt", f"*{LIST}", "LICENSE"]


class Release(Record):
    """release.json"""

    format: int = FORMAT
    repository: str
    revision: str


def download(out: Path, repository: str, revision: str | None) -> Release:
    """Without `revision`: the one that `out` was downloaded at, or else the newest."""
    record = out / "release.json"
    if record.exists():
        earlier = read_record(Release, record, FORMAT)
        revision = revision or (earlier.revision if earlier.repository == repository else None)
    require_writable(out)
    # A cache of its own: given an old one, the Hub's client hides that it could not connect.
    with TemporaryDirectory() as cache:
        snapshot = _snapshot(repository, revision, cache)
        files = _laid_out(snapshot, repository)

    differing = [
        n for n, data in files.items() if (out / n).exists() and (out / n).read_bytes() != data
    ]
    if differing:
        raise InputError(
            f"{out} holds other versions of {short_list(differing)}. Nothing was changed. "
            "Choose another --out, or remove them."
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


def _laid_out(snapshot: Path, repository: str) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for path in sorted(snapshot.rglob("[!.]*")):
        places = (place for name, place in PLACES.items() if re.fullmatch(name, path.name))
        place = "" if path == snapshot / "LICENSE" else next(places, None)
        if place is None or not path.is_file():
            continue
        data = path.read_bytes()
        if files.setdefault(Path(place, path.name).as_posix(), data) != data:
            raise InputError(
                f"{repository} holds two different files named {path.name}. Download it "
                "yourself, and choose between them."
            )
    if not any(name.startswith("specs/") for name in files):
        raise InputError(f"{repository} holds no *_spec.json. Check --repository and --revision.")
    return files
