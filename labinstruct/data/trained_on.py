"""What an adapter was trained on, and which tasks chose its round.

A run or an evaluation keeps this record in trained_on.json, and each adapter in the header of its
own file, so that no copy loses it. Adapters get published, so it holds only fingerprints and
sketches.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field
from safetensors import SafetensorError, safe_open

from labinstruct import migrations
from labinstruct.caveats import CHOSEN_BY_TEST, CONTAMINATED, TRAINED_ON_SYNTHETIC, Caveat
from labinstruct.data.contamination import caveats_of
from labinstruct.data.folder import load_tasks
from labinstruct.data.leaks import (
    NEAR_COPY,
    PHOTO_IN_CLIP,
    SAME_TASK,
    Leaks,
    Split,
    key_of_words,
    leaks_between,
)
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import check_format, digest, staged, write_text
from labinstruct.schema import Record, validate
from labinstruct.video import sketches
from labinstruct.video.footage import frames_of
from labinstruct.video.likeness import Gallery

FORMAT = 1
FILE = "trained_on.json"
HEADER_KEY = "labinstruct_trained_on"
# safetensors opens no file whose header has over 100 MB. That takes over 100,000 tasks.
MAX_RECORD_LENGTH = 80 * 10**6
INHERITED_MARKS = (CONTAMINATED, CHOSEN_BY_TEST, TRAINED_ON_SYNTHETIC)


class Traces(Record):
    """What the leak guard needs to recognise some tasks without their files."""

    keys: tuple[str, ...] = ()
    pictures: tuple[Annotated[str, Field(pattern=sketches.TEXT_PATTERN)], ...] = ()
    """A sketch of each first frame, and of the middle of each reference clip."""
    cleared: tuple[str, ...] = ()
    """The first frames of held-out tasks that the guard has compared with the files themselves."""

    @classmethod
    def of(cls, split: Split, cleared: Iterable[Task]) -> Self:
        keys = {key for task, own in split.keys.items() for key in (*own, key_of_words(task))}
        middles = (probes[len(probes) // 2] for probes in split.probes.values() if probes)
        pictures = map(sketches.sketch_of, (*split.first_frames.values(), *middles))
        return cls(
            keys=tuple(sorted(filter(None, keys))),
            pictures=tuple(sorted(set(map(sketches.to_text, pictures)))),
            cleared=tuple(sorted(set(filter(None, map(_photo_of, cleared))))),
        )

    def found_in(self, split: Split, files: Split) -> Iterator[tuple[str, str]]:
        """Yield ids with reasons. Tasks that are still in `files` also show their edited copies."""
        known, cleared = set(self.keys), set(self.cleared)
        for task, keys in split.keys.items():
            yield from ((task.id, reason) for key, reason in keys.items() if key in known)
        new = split.part(task for task in split.tasks if _photo_of(task) not in cleared)
        if not (new.tasks and known):
            return
        yield from ((task.id, SAME_TASK) for task in new.tasks if key_of_words(task) in known)
        gallery = Gallery([*map(sketches.from_text, self.pictures)])
        for task, picture in new.first_frames.items():
            if gallery.find(sketches.sketch_of(picture))[0]:
                yield task.id, NEAR_COPY
        for task in new.probes:
            frames = Gallery([*map(sketches.sketch_of, frames_of(new.clip_files[task]))])
            if gallery.copied_in(frames):
                yield task.id, PHOTO_IN_CLIP
        if ours := [task for task, keys in files.keys.items() if not known.isdisjoint(keys)]:
            yield from ((m.other.id, m.reason) for m in leaks_between(files.part(ours), new))


class Training(Record):
    trained: Traces
    chose: Traces = Traces()
    """The dev tasks. A run of one round has nothing to choose."""


class History(Record):
    format: int = FORMAT
    runs: tuple[Training, ...] = ()
    """An adapter's own run, and then those of its lora.init and of its frozen LoRA."""
    marks: tuple[str, ...] = ()
    """The kinds of the marks that pass to all that is made from the adapter."""

    @property
    def caveats(self) -> list[Caveat]:
        return [caveat for caveat in INHERITED_MARKS if caveat.kind in self.marks]

    @classmethod
    def of(cls, trained: Split, dev: Split, test: Sequence[Task], rounds: int) -> Self:
        """`test` are the test tasks that the guard has compared with the others."""
        chose = Traces.of(dev, test) if rounds > 1 else Traces()
        run = Training(trained=Traces.of(trained, [*dev.tasks, *test]), chose=chose)
        return cls(runs=(run,) if trained.tasks else ())

    @classmethod
    def joined(cls, histories: Sequence["History"], caveats: Iterable[Caveat] = ()) -> Self:
        kinds = {caveat.kind for caveat in caveats}.union(*(each.marks for each in histories))
        return cls(
            runs=tuple(dict.fromkeys(run for each in histories for run in each.runs)),
            marks=tuple(caveat.kind for caveat in INHERITED_MARKS if caveat.kind in kinds),
        )

    def save_in(self, folder: Path) -> None:
        write_text(folder / FILE, self.model_dump_json())

    def stamp(self, file: Path) -> None:
        """Write this record into the header of a .safetensors file. Its tensors stay the same."""
        text = self.model_dump_json()
        if not self.runs or len(text) > MAX_RECORD_LENGTH or _in_header(file) == text:
            return
        with staged(file) as stage, file.open("rb") as old, stage.open("wb") as new:
            header = json.loads(old.read(int.from_bytes(old.read(8), "little")))
            header["__metadata__"] = (header.get("__metadata__") or {}) | {HEADER_KEY: text}
            encoded = json.dumps(header, separators=(",", ":")).encode()
            encoded += b" " * (-len(encoded) % 8)  # so that the tensors stay aligned
            new.write(len(encoded).to_bytes(8, "little") + encoded)
            shutil.copyfileobj(old, new)


@dataclass(frozen=True)
class Seen:
    """What some adapters already know of the tasks that are to score them."""

    history: History
    trained: dict[str, str]
    """The reason for each task that they were trained on, by its id."""
    chose: dict[str, str]
    """The same for each task that helped to choose their rounds."""

    @classmethod
    def by(cls, adapters: Iterable[Path | None], split: Split) -> Self:
        histories, trained, chose = [], dict[str, str](), dict[str, str]()
        for adapter in filter(None, adapters):
            histories.append(history := history_of(adapter))
            train, dev, _ = _tasks_of(_run_of(adapter))
            for run in history.runs:  # a task keeps its first reason, which is the strongest
                trained = dict(reversed([*run.trained.found_in(split, train)])) | trained
                chose = dict(reversed([*run.chose.found_in(split, dev)])) | chose
        return cls(History.joined(histories), trained, chose)

    @property
    def caveats(self) -> list[Caveat]:
        """The marks of a result on these tasks."""
        new = [CONTAMINATED] * bool(self.trained) + [CHOSEN_BY_TEST] * bool(self.chose)
        return History.joined([self.history], new).caveats

    def refuse(self, which: str, remedy: str, accepted: Iterable[Caveat] = ()) -> None:
        """Refuse a leak, unless its mark is `accepted` or the adapters have that mark anyway."""
        marks = [*accepted, *self.history.caveats]
        for found, mark, what in (
            (self.trained, CONTAMINATED, "was trained on them, or on their material"),
            (self.chose, CHOSEN_BY_TEST, "is from a run that uses them to choose its round"),
        ):
            if found and mark not in marks:
                pairs = Leaks([f"{id_}: {reason}" for id_, reason in sorted(found.items())])
                raise InputError(
                    f"These tasks are not held-out ones, because {which} {what}:\n{pairs}\n"
                    f"{remedy} To go on anyway, pass --allow-leaks, which marks every result."
                )


def history_of(adapter: Path) -> History:
    """It has no runs for an adapter that another tool trained. An evaluation has its adapter's."""
    if (adapter / FILE).is_file() and not _files_of(adapter):
        return _parsed((adapter / FILE).read_bytes(), adapter / FILE)
    in_files = ((file, _in_header(file)) for file in _files_of(adapter))
    found = [_parsed(text, file) for file, text in in_files if text]
    if (run := _run_of(adapter)) and ((run / FILE).exists() or not found):
        found.insert(0, history_of_run(run))  # the run may have been extended since
    return History.joined(found, caveats_of(adapter))


def history_of_run(run: Path) -> History:
    """A run without the file has its record made from its data, if that is still in its place."""
    if (run / FILE).exists():
        return _parsed((run / FILE).read_bytes(), run / FILE)
    recipe, (trained, dev, test) = _recipe_of(run), _tasks_of(run)
    leaked = {match.other.id for each in (trained, dev) for match in leaks_between(each, test)}
    clean = [task for task in test.tasks if task.id not in leaked]
    own = History.of(trained, dev, clean, recipe["train"].get("rounds", 1))
    parents = filter(None, (recipe["lora"].get("init"), recipe["model"].get("frozen_lora")))
    inherited = [history_of(Path(each)) for each in parents if _run_of(Path(each)) != run]
    return History.joined([own, *inherited], caveats_of(run))


def _files_of(adapter: Path) -> list[Path]:
    """An adapter is a file, a folder, or a name with `*`."""
    if adapter.is_dir():
        return sorted(adapter.glob("[!.]*.safetensors"))
    return sorted(adapter.parent.glob(adapter.name)) if "*" in adapter.name else [adapter]


def _in_header(file: Path) -> str | None:
    with suppress(OSError, SafetensorError), safe_open(file, "numpy") as opened:
        text: str | None = (opened.metadata() or {}).get(HEADER_KEY)
        return text
    return None  # the code that loads the adapter says what is wrong with it


def _parsed(text: str | bytes, file: Path) -> History:
    try:
        document = json.loads(text)
        found = int(document["format"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file} has a damaged record of its training. Copy it again.") from None
    check_format(file, found, FORMAT)
    return validate(History, document, file)


def _run_of(adapter: Path) -> Path | None:
    """The run among whose checkpoints the adapter lies."""
    place = adapter.resolve()
    for folder in (place, *place.parents[:2]):
        is_checkpoint = folder.name.startswith("round-") and folder.parent.name == "checkpoints"
        if is_checkpoint and (folder.parents[1] / "run.json").exists():
            return folder.parents[1]
    return None


def _recipe_of(run: Path) -> dict[str, Any]:
    record = migrations.run_record(run / "run.json")
    return dict(record["recipe"], dev_tasks=record.get("dev_tasks") or ())


def _tasks_of(run: Path | None) -> tuple[Split, Split, Split]:
    """A run's training tasks, dev and test. A folder that is gone has no tasks."""
    if run is None:
        return Split([]), Split([]), Split([])
    recipe = _recipe_of(run)
    data, carved = recipe["data"], set(recipe["dev_tasks"])
    train, dev, test = (_split_in(data.get(name)) for name in ("train", "dev", "test"))
    if not data.get("dev"):
        dev = train.part(task for task in train.tasks if task.id in carved)
    used = (t for t in train.tasks if t.id not in carved and data.get("level") in (None, t.level))
    return train.part(used), dev, test


def _split_in(folder: str | None) -> Split:
    with suppress(InputError):
        return Split(load_tasks(folder), Path(folder)) if folder else Split([])
    return Split([])


def _photo_of(task: Task) -> str | None:
    return digest(task.first_frame.read_bytes()) if task.first_frame.is_file() else None
