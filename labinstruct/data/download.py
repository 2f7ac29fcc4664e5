"""Download the official release from the Hub and from GitHub, and arrange it as a data folder."""

import re
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from labinstruct import github
from labinstruct.data.coverage import is_whole_benchmark
from labinstruct.data.folder import short_list
from labinstruct.data.groups import OFFICIAL_ID, source_name, source_of, stated
from labinstruct.data.sources import ANNOTATIONS, SOURCE_LIST
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import locked, write_bytes, write_json
from labinstruct.schema import Record, read_record

FORMAT = 1
REPOSITORY = "CSU-JPG/LabInstruct"
GITHUB_COMMIT = "4506d754a55c1bf07ecdd3de1bb7cca0b7957c4c"
RECORD = "release.json"
JUDGES_PROMPT = "rules/vlm_judge.txt"
AUTHORS_PROMPTS = [
    f"rules/{name}.txt" for name in ("L1_vlm_annotation", "L2_vlm_annotation", "qa_generation")
]
# A file's name decides its subfolder, whichever folder it is in on the Hub.
SUBFOLDERS = {
    r".+_spec\.json": "specs",
    r".+_qa\.json": "checklists",
    r"\d+\.txt": ANNOTATIONS,
    re.escape(SOURCE_LIST): "",
    r"(vlm_judge|L[12]_vlm_annotation|qa_generation)\.txt": "rules",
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


def complete_from_github(out: Path, tasks: Sequence[Task]) -> None:
    """Add the files that `out` lacks. The tasks themselves come only from the Hub's revision."""
    if not missing_files(out, tasks):
        return
    path = f"{REPOSITORY}/archive/{GITHUB_COMMIT}.zip"
    try:
        with ZipFile(BytesIO(github.download(path))) as archive, locked(out):
            for member in archive.infolist():
                name = _destination(Path(*Path(member.filename).parts[1:]))
                is_task = name and name.startswith(("specs/", "checklists/"))
                if name and not (is_task or member.is_dir() or (out / name).exists()):
                    write_bytes(out / name, archive.read(member))
    except (InputError, BadZipFile) as error:
        raise InputError(f"{github.address_of(path)} cannot be downloaded ({error}).") from None


def missing_files(out: Path, tasks: Sequence[Task]) -> dict[str, str]:
    """Return what a data folder lacks of the release, each with what that blocks."""
    blocks = {
        JUDGES_PROMPT: "An API judge cannot score these tasks by the paper's protocol.",
        SOURCE_LIST: "`data sources` and `data prepare` cannot run.",
        **dict.fromkeys(AUTHORS_PROMPTS, "Only `author --prompts` needs it."),
    }
    missing = {name: blocked for name, blocked in blocks.items() if not (out / name).exists()}
    annotated = {source_name(file.stem) for file in (out / ANNOTATIONS).glob("*.txt")}
    if uncut := [task for task in tasks if source_of(task) not in annotated]:
        files = sorted({f"{ANNOTATIONS}/{source_of(task)}.txt" for task in uncut})
        missing[short_list(files, 3)] = (
            f"Without these cut times, `data prepare` cannot make the first frames of {len(uncut)} "
            f"of the {len(tasks)} tasks, so no video can be generated for them. The cut times may "
            f"be unpublished: ask the authors, at {github.address_of(REPOSITORY)}."
        )
    return missing


def is_official(folder: Path, tasks: Sequence[Task]) -> bool:
    """Say whether these are tasks of the benchmark, also if they were copied out of a download."""

    def is_released(task: Task) -> bool:
        has_official_spec = stated(task, "difficulty_features") and not stated(task, "labels")
        return bool(OFFICIAL_ID.fullmatch(task.id) and has_official_spec)

    return (folder / RECORD).exists() or is_whole_benchmark(tasks) or any(map(is_released, tasks))


def _destination(path: Path) -> str | None:
    matches = (folder for name, folder in SUBFOLDERS.items() if re.fullmatch(name, path.name))
    subfolder = "" if path == Path("LICENSE") else next(matches, None)
    return None if subfolder is None else Path(subfolder, path.name).as_posix()


def _download(out: Path, repository: str, revision: str | None) -> Release:
    record = out / RECORD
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
        if not (path.is_file() and (name := _destination(path.relative_to(snapshot)))):
            continue
        data = path.read_bytes()
        if files.setdefault(name, data) != data:
            raise InputError(
                f"{repository} holds two different files named {path.name}. Download the "
                "data set by hand, and keep one of the two."
            )
    if not any(name.startswith("specs/") for name in files):
        raise InputError(f"{repository} holds no *_spec.json. Check --repository and --revision.")
    return files
