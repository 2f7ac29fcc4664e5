import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from labinstruct.cli.flags import flags_for, given
from labinstruct.cli.printing import print_either, print_usage
from labinstruct.data.folder import short_list
from labinstruct.errors import InputError, require_within
from labinstruct.extras import require_extra
from labinstruct.local_server import LocalServer
from labinstruct.progress import printable
from labinstruct.schema import fold, nest, validate
from labinstruct.tools.author.benches import MAX_BENCHES, plan_benches
from labinstruct.tools.author.cuts import CutTable
from labinstruct.tools.author.dry_run import RemainingWork
from labinstruct.tools.author.ids import assign_ids
from labinstruct.tools.author.inputs import Inputs, parse_level, read_inputs
from labinstruct.tools.author.official_prompts import OfficialPrompts
from labinstruct.tools.author.pipeline import Outcome, Pipeline, require_own_folder
from labinstruct.tools.author.provenance import FOLDER, Provenance, locked
from labinstruct.tools.author.review import ReviewSession
from labinstruct.tools.author.review_server import review_page
from labinstruct.tools.author.screening import HeldOut
from labinstruct.tools.author.settings import Endpoint, Options
from labinstruct.tools.author.splitting import SPLITS_FILE

logger = logging.getLogger(__name__)

ModelFlags: Any = flags_for(Endpoint, without=("moved", "serve", "gpus", "response_format"))
NEEDS_MODEL = "Pass --model and --base-url."


def run(
    inputs: tuple[Path, ...] = (),
    /,
    *,
    out: Path,
    benches: int = 0,
    cuts_from: Literal["video", "finebio", "expvid"] | None = None,
    columns: str = "",
    level: str = "",
    discipline: str = "",
    propose: int = 0,
    held_out: tuple[Path, ...] = (),
    prompts: Path | None = None,
    dev_share: float = 0.15,
    attempts: int = 3,
    dry_run: bool = False,
    review: bool = False,
    port: int = 0,
    json: bool = False,
    model: ModelFlags,
) -> int:
    """Draft training tasks from your lab videos, photos and tables, or from nothing.

    You can edit the drafts and run the command again. It then redoes only the stages that depend
    on your edits.

    Args:
        inputs: CSV, JSONL or parquet tables, or folders of clips and photos.
            A table has the column file, video or image, and optionally start, end, level,
            discipline, note, instruction, checklist and source.
            In a folder, each photo needs its instruction in a .txt file of the same name.
        out: The folder for drafts/, which you may edit, and for the data folders train/ and dev/.
        benches: The number of benches that the model invents and --image.model draws, up to 5,000.
        cuts_from: Only write a table of cuts into --out, for you to edit and then pass as an input.
            The inputs are long videos, or the folders of the data set FineBio or ExpVid.
        columns: Your table's names for columns, as in file=clip,instruction=long_caption.
        level: The level of inputs that do not state one, and of all benches: L1 or L2.
            By default, the number of actions decides.
        discipline: The discipline of inputs that do not state one, and of all benches.
            By default, the model decides.
        propose: The maximum number of further tasks to propose for each first frame, from 0 to 20.
        held_out: Data folders, such as the test set. A task that leaks one of theirs is dropped.
        prompts: Your copy of the official release's data/rules, whose drafting prompts are used.
        dev_share: The fraction of the tasks that go to dev, from 0 to 0.5.
            All tasks of one source video go to the same split.
        attempts: The maximum number of requests for one valid draft or picture, from 1 to 10.
        dry_run: Estimate the requests, tokens and cost. No request is sent, and --out is unchanged.
        review: Serve a web page on which you edit, approve or reject the tasks in --out.
            Pass no inputs with it.
        port: The port of that page, at 127.0.0.1. With 0, it is the last one used, or a free one.
        json: Print the result as one JSON document.
    """
    if review:
        _refuse_with("--review", inputs=inputs, benches=benches, dry_run=dry_run, json=json)
        return _review(out, port)
    if not (inputs or benches):
        raise InputError(
            "No input was given. Pass a table, a folder of clips or photos, or --benches N."
        )
    require_within("--benches", benches, 0, MAX_BENCHES)
    require_within("--propose", propose, 0, 20)
    require_within("--dev-share", dev_share, 0, 0.5)
    require_within("--attempts", attempts, 1, 10)
    flags = nest(given(model), "flags")
    if benches and "model" not in flags:
        raise InputError(f"A language model invents the benches. {NEEDS_MODEL}")
    settings = validate(Endpoint, flags, "flags") if flags else None
    official = OfficialPrompts(prompts) if prompts else None
    options = Options(out, settings, attempts, propose, dev_share, official)
    require_own_folder(options)

    if cuts_from:
        unused = {"columns": columns, "level": level, "discipline": discipline, "propose": propose}
        _refuse_with("--cuts-from", benches=benches, held_out=held_out, prompts=prompts, **unused)
        return _write_cuts(cuts_from, inputs, options, dry_run, json)
    if bool(benches) != bool(settings and settings.image):
        raise InputError("--benches and --image.model need each other. Pass both, or neither.")
    default_level, guard = parse_level(level, "--level"), HeldOut(held_out, out)
    with TemporaryDirectory() as scratch:
        media = Path(scratch) if dry_run else out / "media"
        stored = [each.record for each in Provenance.all_in(out)]
        ignored = max((record.unused_columns for record in stored), default="")
        found = read_inputs(inputs, default_level, discipline, columns, media, ignored)
        found.tasks = assign_ids(found, stored)
        found.add(plan_benches(benches, out, default_level, fold(discipline)))
        if not settings and (bare := [task.id for task in found.tasks if not task.checklist]):
            raise InputError(f"These tasks have no checklist: {short_list(bare)}. {NEEDS_MODEL}")
        if dry_run:
            (work := RemainingWork(options)).add_inputs(found, guard)
            return _print_remaining(work, json)
    return _draft(found, options, guard, json)


def _draft(inputs: Inputs, options: Options, held_out: HeldOut, json: bool) -> int:
    _name_each("Failed", inputs.bad_rows)  # now, so that the user can stop and correct them
    outcome = Pipeline(options, held_out).run(inputs)
    print_either(json, asdict(outcome), "\n".join(map(printable, _summary(outcome, options))))
    if options.model:
        print_usage(options.model, options.out, "The model")
    _name_each("Dropped", outcome.dropped)
    _name_each("Failed", {k: v for k, v in outcome.failed.items() if k not in inputs.bad_rows})
    return 2 if inputs.bad_rows else int(bool(outcome.failed))


def _write_cuts(
    kind: str, inputs: Sequence[Path], options: Options, dry_run: bool, json: bool
) -> int:
    table = CutTable(options.out / f"{kind}_cuts.csv")
    work = RemainingWork(options)
    if kind == "finebio":
        table.add_finebio(inputs)
    elif kind == "expvid":
        table.add_expvid(inputs)
    elif not options.model:
        raise InputError(f"A model finds the steps in a video. {NEEDS_MODEL}")
    elif dry_run:
        for seconds in table.recordings_in(inputs).values():
            work.add_recording(seconds)
    else:
        require_extra("author", "--cuts-from video")
        table.add_recordings([*table.recordings_in(inputs)], options.model, options.attempts)
        print_usage(options.model, options.out, "The model")
    if dry_run:
        work.tasks, work.failed, work.dropped = len(table.cuts), table.failed, table.dropped
        return _print_remaining(work, json)

    table.save()
    result = {"table": str(table.path), "cuts": len(table.cuts)}
    text = f"Cuts: {len(table.cuts):,} in {table.path}. Edit the table, and pass it as an input."
    print_either(json, result | {"failed": table.failed, "dropped": table.dropped}, text)
    _name_each("Dropped", table.dropped)
    _name_each("Failed", table.failed)
    return int(bool(table.failed))


def _review(out: Path, port: int) -> int:
    if not (out / FOLDER).is_dir():
        raise InputError(f"{out} holds no drafts. Name the --out of `labinstruct author`.")
    with LocalServer(port, out / FOLDER / ".address") as server, locked(out):
        session = ReviewSession(out)
        server.serve(review_page(session))
    counts = Counter(session.states.values())
    logger.info(
        f"Approved: {counts['approved']:,}; rejected: {counts['rejected']:,}; "
        f"open: {counts['open']:,}."
    )
    return 0


def _print_remaining(work: RemainingWork, json: bool) -> int:
    printout = work.describe()
    print_either(json, printout.document, printout.text)
    _name_each("Dropped", work.dropped)
    _name_each("Failed", work.failed)
    return 0


def _refuse_with(flag: str, **others: object) -> None:
    if used := [name for name, value in others.items() if value]:
        other = "inputs" if used[0] == "inputs" else f"--{used[0].replace('_', '-')}"
        raise InputError(f"{flag} cannot be combined with {other}. Run two commands.")


def _name_each(what: str, reasons: Mapping[str, str]) -> None:
    for name, reason in sorted(reasons.items()):
        logger.warning(printable(f"{what}: {name}: {reason}"))


def _summary(outcome: Outcome, options: Options) -> list[str]:
    out, counts = options.out, Counter(outcome.placed.values())
    lines = [f"Review {task}: {note}" for task, notes in outcome.review.items() for note in notes]
    if outcome.withdrawn:
        lines.append(
            "These tasks are no longer among the inputs, so they remain only in drafts/: "
            f"{short_list(outcome.withdrawn)}."
        )
    lines.append(
        f"Tasks: {counts['train']:,} in {out / 'train'}, {counts['dev']:,} in {out / 'dev'}. "
        f"Approved: {len(outcome.approved):,}; rejected: {len(outcome.rejected):,}; "
        f"dropped: {len(outcome.dropped):,}; failed: {len(outcome.failed):,}."
    )
    if len(outcome.approved) < len(outcome.placed):
        lines.append(f"To review the tasks, run: labinstruct author --out {out} --review")
    if options.dev_share and counts["train"] and not counts["dev"]:
        lines.append(
            "Dev is empty, because one recording stays on one side, and so do files with much the "
            "same view. Name each file's recording in a `source` column, add another recording, "
            f"or move a source to dev in {out / SPLITS_FILE}."
        )
    return lines
