import shlex
from collections.abc import Sequence
from pathlib import Path

from labinstruct.cli.printing import OutputFlags
from labinstruct.data.folder import load_tasks
from labinstruct.data.sources import VIDEOS, Source, load_sources
from labinstruct.errors import InputError
from labinstruct.files import write_text
from labinstruct.report.document import Document, Record, Table

BATCH_HEADER = "# Missing source videos, for yt-dlp --batch-file\n"


def run(*, data: Path = Path("data"), batch_file: Path | None = None, output: OutputFlags) -> int:
    """List the source videos that you still have to collect. Those with most tasks come first.

    Args:
        data: The data folder, which holds video_sources.csv.
        batch_file: Write the addresses of the missing videos to this file, as a list for yt-dlp.
    """
    known = load_sources(data, load_tasks(data))
    sources = [source for source in known if source.tasks]
    missing = sorted((s for s in sources if s.is_missing), key=lambda s: -len(s.tasks))
    listed = [{"source": s.id, "url": s.url, "note": s.note, "file": s.file_name} for s in missing]
    ids = [[task.id for task in source.tasks] for source in missing]
    records: list[Record] = [
        {**row, "tasks": " ".join(tasks)} for row, tasks in zip(listed, ids, strict=True)
    ]
    rows = [
        [s.file_name, f"{s.url} {s.note}".strip(), ", ".join(tasks)]
        for s, tasks in zip(missing, ids, strict=True)
    ]
    table = Table("Missing source videos", ["Save as", "From", "Tasks"], rows, prose=True)
    notes = [f"Missing: {len(missing)} of {len(sources)} sources, for {sum(map(len, ids))} tasks."]
    if unused := len(known) - len(sources):
        notes.append(f"{unused} more sources are listed, but have no task in {data}.")
    if batch_file:
        notes += _write_batch_file(batch_file, missing, data)
    elif any(source.download_url for source in missing):
        notes.append("To download them with yt-dlp, add --batch-file urls.txt.")
    notes.append(
        f"Save the videos in {data / VIDEOS}, then run: labinstruct data prepare --data {data}"
    )
    json = {
        "sources": len(sources),
        "missing": [{**row, "tasks": tasks} for row, tasks in zip(listed, ids, strict=True)],
    }
    output.show(Document(json, records, [table] if rows else [], notes))
    return 0


def _write_batch_file(file: Path, missing: Sequence[Source], data: Path) -> list[str]:
    """Return the notes that tell the user what to do with the file."""
    if file.exists() and not (file.is_file() and _is_batch_file(file)):
        raise InputError(
            f"{file} exists, and this command did not write it. Choose another --batch-file."
        )
    urls = [*dict.fromkeys(url for source in missing if (url := source.download_url))]
    write_text(file, BATCH_HEADER + "".join(f"{url}\n" for url in urls))
    notes = [f"Addresses in {file}: {len(urls)}."]
    if urls:
        command = ["yt-dlp", "--batch-file", str(file), "--paths", str(data / VIDEOS)]
        notes.append(f"To download them, run: {shlex.join(command)}")
    if by_hand := [source.id for source in missing if not source.download_url]:
        notes.append(
            f"Copy these sources from their data sets yourself: {', '.join(sorted(by_hand))}."
        )
    return notes


def _is_batch_file(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return text.read(len(BATCH_HEADER)) in (BATCH_HEADER, "")
