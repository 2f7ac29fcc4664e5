from pathlib import Path

from labinstruct.benchmark.folder import load_tasks
from labinstruct.benchmark.sources import load_sources
from labinstruct.cli.printing import OutputFlags
from labinstruct.eval.report.document import Document, Record, Table


def run(*, data: Path = Path("data"), output: OutputFlags) -> int:
    """List the source videos that are still to collect, those with the most tasks first.

    Args:
        data: A data folder, with video_sources.csv.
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
    table = Table("Missing source videos", ["Save as", "From", "Unlocks"], rows, prose=True)
    unused = len(known) - len(sources)
    notes = [
        f"Missing: {len(missing)} of {len(sources)} sources, for {sum(map(len, ids))} tasks.",
        *[f"{unused} more are listed, but have no task in {data}."] * bool(unused),
        f"Save videos in {data}, then run: labinstruct data prepare --data {data}",
    ]
    json = {
        "sources": len(sources),
        "missing": [{**row, "tasks": tasks} for row, tasks in zip(listed, ids, strict=True)],
    }
    output.show(Document(json, records, [table] * bool(rows), notes))
    return 0
