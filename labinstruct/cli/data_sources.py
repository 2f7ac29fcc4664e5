from pathlib import Path

from labinstruct.benchmark.folder import load_tasks
from labinstruct.benchmark.sources import load_sources
from labinstruct.cli.printing import OutputFlags
from labinstruct.eval.report.document import Document, Record, Table


def run(*, data: Path = Path("data"), output: OutputFlags) -> int:
    """List the source videos that you still have to collect. Those with most tasks come first.

    Args:
        data: The data folder, which holds video_sources.csv.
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
    notes.append(f"Save the videos in {data}, then run: labinstruct data prepare --data {data}")
    json = {
        "sources": len(sources),
        "missing": [{**row, "tasks": tasks} for row, tasks in zip(listed, ids, strict=True)],
    }
    output.show(Document(json, records, [table] if rows else [], notes))
    return 0
