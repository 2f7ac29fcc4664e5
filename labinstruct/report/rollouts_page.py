"""Show groups of rollouts side by side: as tables for `explain`, and as a page for `report`."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from labinstruct.caveats import is_contaminated, texts
from labinstruct.data.task import Item
from labinstruct.eval.result import CONTAMINATED_LABEL
from labinstruct.eval.summary import Number
from labinstruct.report.document import Cell, Document, Record, Table
from labinstruct.report.notes import judge_notes
from labinstruct.report.page_videos import PageVideos
from labinstruct.report.pages import write_page
from labinstruct.report.score_tables import missed_items
from labinstruct.reward.scoring import missed
from labinstruct.reward.verdicts import Answer
from labinstruct.runs.rollouts import Group, Rollout, Selection

MEANING = (
    "These are training rollouts, not held-out tasks. The update makes a video with a positive "
    "advantage more likely, and one with a negative advantage less likely."
)


def rollouts_document(selection: Selection) -> Document:
    groups, notes = selection.groups, _notes(selection)
    json = {
        "total_groups": selection.among,
        "groups": [
            _place(group)
            | {"instruction": group.task.instruction, "videos": list(map(_json, group.rollouts))}
            for group in groups
        ],
        "notes": notes,
    }
    records: list[Record] = [
        _place(group) | _fields(rollout) | {"missed": _missed_ids(rollout)}
        for group in groups
        for rollout in group.rollouts
    ]
    tables = [table for group in groups for table in _tables(group) if table.rows]
    marks = [CONTAMINATED_LABEL] if is_contaminated(selection.caveats) else []
    return Document(json, records, tables, notes, marks)


def write_rollouts_page(page: Path, title: str, selection: Selection) -> None:
    videos = PageVideos(page)
    write_page(
        page,
        "rollouts.html.jinja",
        title=title,
        notes=_notes(selection),
        groups=selection.groups,
        link=videos.link,
        numbers_of=_numbers,
        summary_of=_summary,
        missed_by_all=_missed_by_all,
    )
    videos.remove_unused()


def _notes(selection: Selection) -> list[str]:
    groups, notes = selection.groups, [*texts(selection.caveats), MEANING]
    if len(groups) < selection.among:
        notes.append(
            f"These are {len(groups)} of {selection.among:,} groups, evenly spread. For others, "
            "raise --groups, or name the folder of a round, a step or a group."
        )
    return [*notes, *judge_notes(judge for group in groups for judge in group.judges)]


def _title(group: Group) -> str:
    return f"Round {group.round}, step {group.step}, group {group.slot}: {group.task.id}"


def _place(group: Group) -> Record:
    return {"round": group.round, "step": group.step, "group": group.slot, "task": group.task.id}


def _fields(rollout: Rollout) -> Record:
    return {
        "video": str(rollout.video),
        "reward": rollout.used.reward,
        "advantage": rollout.used.advantage,
        "overall": rollout.overall,
        "failure": rollout.failure,
    }


def _json(rollout: Rollout) -> dict[str, Any]:
    return {**_fields(rollout), "terms": rollout.used.terms, "missed": missed_items(rollout.sample)}


def _numbers(rollout: Rollout) -> dict[str, Number]:
    return {
        "Advantage": Number(rollout.used.advantage, style="+.2f"),
        "Reward": Number(rollout.used.reward, style=".3f"),
        "Overall": Number(rollout.overall),
    }


def _missed_ids(rollout: Rollout) -> str:
    return ", ".join(answer.item.qa_id for answer in missed(rollout.sample.answers))


def _misses(group: Group) -> Counter[Item]:
    return Counter(a.item for rollout in group.rollouts for a in missed(rollout.sample.answers))


def _judged(group: Group) -> int:
    return sum(bool(rollout.sample.answers) for rollout in group.rollouts)


def _missed_by_all(group: Group) -> dict[Item, dict[Answer, list[str]]]:
    """These items do not tell the videos apart. Each has its answers, with the videos' names."""
    common = (item for item, count in _misses(group).items() if count == _judged(group))
    videos: dict[Item, dict[Answer, list[str]]] = {item: defaultdict(list) for item in common}
    for rollout in group.rollouts:
        for answer in rollout.sample.answers:
            if answer.item in videos:
                videos[answer.item][replace(answer, confidence=None)].append(rollout.video.name)
    return videos


def _summary(group: Group) -> list[Number]:
    """The mean, the lowest and the highest reward, and their standard deviation."""
    rewards = [each.used.reward for each in group.rollouts if each.used.reward is not None]
    return [Number(f(rewards) if rewards else None, style=".3f") for f in (fmean, min, max, pstdev)]


def _tables(group: Group) -> list[Table]:
    videos: list[list[Cell]] = [
        [
            rollout.video.name,
            *_numbers(rollout).values(),
            rollout.failure_text or _missed_ids(rollout),
        ]
        for rollout in group.rollouts
    ]
    misses = _misses(group)
    items = [
        [f"{item.qa_id} ({item.importance})", f"{misses[item]}/{_judged(group)}", item.question]
        for item in group.task.checklist
        if misses[item]
    ]
    header = ["Video", "Advantage", "Reward", "Overall", "Missed"]
    instruction = f": {group.task.instruction}" if group.task.instruction else ""
    return [
        Table(_title(group), header, videos, prose=True, wraps=True),
        Table(
            f"Missed items of {group.task.id}{instruction}",
            ["Item", "Missed by", "Question"],
            items,
            prose=True,
            wraps=True,
        ),
    ]
