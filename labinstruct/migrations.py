"""Read a stored file as today's format. No other module knows that there was an earlier one.

A file is upgraded in memory and is never rewritten, so an interruption cannot harm it. Files of
format 1 gained keys from one release to the next, so each step looks for the keys that it needs.
"""

import ast
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import Any, TypeAlias

from labinstruct.errors import InputError
from labinstruct.files import MAX_OWN_BYTES, check_format, read_json

Document: TypeAlias = dict[str, Any]

AUDIT_FORMAT = 3
DISTILLED_FORMAT = 3
DRAFT_FORMAT = 4
MANIFEST_FORMAT = 4
META_FORMAT = 3
RUN_FORMAT = 4
SCORES_FORMAT = 3
STUDY_FORMAT = 3
VERDICTS_FORMAT = 3

NOT_ALWAYS_RECORDED = ("model_content", "dtype", "server")
"""A system that lacks one of these keys may have had any value."""

# A caveat was only a sentence. These are its words, so they must never be changed.
NOT_COMPARABLE = ": not comparable with the paper."
CAVEAT_KINDS = {
    "Contaminated: this model was trained on held-out tasks": "contaminated",
    NOT_COMPARABLE: "not_comparable",
    "Simulated lab: ": "simulated",
    "Alarm: from round ": "alarm",
}
PAPERS_PROMPT = "file-95004ca0dfa3b28c"
# The fingerprints of a run's inputs had sentences as keys.
INPUT_KEYS = {
    "the tasks in data.train": "data.train",
    "the tasks in data.dev": "data.dev",
    "the tasks in data.test": "data.test",
    "the reference clips": "data.train/video_clips",
    "the weights in model.path": "model.path",
    "the code of model.family": "model.family",
    "the adapter in model.frozen_lora": "model.frozen_lora",
    "the adapter in lora.init": "lora.init",
    "the judge's prompt": "judge.prompt_file",
    "the distilled judge": "judge.model",
    "the judge's code or identity": "judge.model",
    "the test judge's prompt": "test_judge.prompt_file",
    "the distilled test judge": "test_judge.model",
    "the test judge's code or identity": "test_judge.model",
}
# A run did not record its family. Only that family's adapters had this layer.
FAMILY_BY_LAYER = {
    "blocks.0.attn1.to_q": "wan",
    "transformer_blocks.0.attn1.to_q": "ltx",
    "layers.0.self_attn.add_q_proj": "cosmos",
    "transformer_blocks.0.attn.to_q": "minimax",
    "blocks.0.attn.to_q": "lingbot",
}
OBJECTIVE_TITLES = {"grpo": "GRPO", "nft": "DiffusionNFT"}
# `author` ignored these columns in a table of cuts.
UNUSED_COLUMNS = "(?:domain|checklist|qa_item|task_level|prompt(?:_for_gen)?|caption|text)s?"


def _read(path: Path, current: int, upgrade: Callable[[Document], None]) -> Any:
    return _upgraded(read_json(path, MAX_OWN_BYTES), path, current, upgrade)


def _upgraded(document: Any, path: Path, current: int, upgrade: Callable[[Document], None]) -> Any:
    """`upgrade` changes the document in place."""
    if not isinstance(document, dict) or not isinstance(found := document.get("format", 1), int):
        return document  # its reader names what is wrong
    check_format(path, found, current)
    if found < current:
        try:
            upgrade(document)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Repair or replace it.") from None
    return document | {"format": current}


def verdicts(path: Path) -> Any:
    def upgrade(stored: Document) -> None:
        _upgrade_judge(stored.get("judge"))
        if origin := stored.get("video_origin"):
            origin["maker"].pop("defaults", None)
            origin["caveats"] = _caveats(origin.get("caveats", []))

    return _read(path, VERDICTS_FORMAT, upgrade)


def video_meta(path: Path) -> Document:
    """Return an empty record if another tool wrote the file."""

    def upgrade(stored: Document) -> None:
        stored["cuts_inputs"] = True
        if stored["format"] == 1:
            _state_defaults(stored)
            if "adapter" in stored:
                stored.setdefault("renames_loras", None)
        stored["caveats"] = _caveats(stored.get("caveats", []))

    meta = read_json(path)
    is_ours = isinstance(meta, dict) and isinstance(meta.get("format"), int)
    return _upgraded(meta, path, META_FORMAT, upgrade) if is_ours else {}


def scores(path: Path) -> Any:
    def upgrade(stored: Document) -> None:
        stored["caveats"] = _caveats(stored["caveats" if "caveats" in stored else "notes"])
        stored.setdefault("intervals", {})
        if stored.get("origin") is None:
            from labinstruct.origin import META, system_in

            first = min(path.parent.glob(f"videos/*/{META}"), default=None)
            stored["origin"] = system_in(video_meta(first)) if first else {}
        stored["origin"].pop("defaults", None)

    return _read(path, SCORES_FORMAT, upgrade)


def manifest(path: Path, data: Path | None) -> Any:
    """`data` has the tasks of an evaluation that did not store them."""

    def upgrade(stored: Document) -> None:
        stored["caveats"] = _caveats(stored["caveats"])
        if path.parent.name == "second_judge" and (path.parents[1] / "videos").is_dir():
            stored["second_judge"] = True

    if not path.exists():
        return _manifest_from_scores(path.parent, data)
    return _read(path, MANIFEST_FORMAT, upgrade)


def _manifest_from_scores(folder: Path, data: Path | None) -> Document:
    from labinstruct.data.folder import load_tasks

    saved, whole = scores(folder / "scores.json"), folder.resolve()
    record = whole.parent.parent.parent / "run.json"
    if data is None and whole.name in ("dev", "test") and record.exists():
        data = Path(run_record(record)["recipe"]["data"][whole.name])
    if data is None:
        raise InputError(f"{folder} does not list its tasks. Give their data folder with --data.")
    ids = {*saved.get("tasks", ()), *(Path(video).name for video in saved.get("unjudged", ()))}
    if not (tasks := [vars(task) for task in load_tasks(data) if task.id in ids]):
        raise InputError(f"{folder} has no verdicts on the tasks of {data}. Check --data.")
    caveats = [c for c in saved["caveats"] if c["kind"] not in ("other", "simulated", "alarm")]
    return {
        "samples": saved.get("samples_per_task", 1),
        "caveats": caveats,
        "tasks": tasks,
        "second_judge": whole.name == "second_judge",
    }


def rating_study(path: Path) -> Any:
    def upgrade(stored: Document) -> None:
        for model in stored["subjects"]:
            model["caveats"] = _caveats(model["caveats"])

    return _read(path, STUDY_FORMAT, upgrade)


def audit(path: Path) -> Any:
    def upgrade(stored: Document) -> None:
        _upgrade_judge(stored.get("judge"))
        if not stored.get("judge"):
            fault = (
                "it lacks the controls looped and restyled. Run the same `labinstruct audit` "
                "command again, which judges only the missing clips"
            )
            stored |= {"passed": False, "faults": [*stored["faults"], fault]}
            stored |= {"judge": {"model": "unknown"}, "judge_fingerprint": "", "borrowed_from": {}}

    return _read(path, AUDIT_FORMAT, upgrade)


def distilled_judge(path: Path) -> Any:
    return _read(path, DISTILLED_FORMAT, lambda stored: _upgrade_judge(stored["teacher"]))


def draft_record(path: Path) -> Any:
    def upgrade(stored: Document) -> None:
        if stored.get("format", 1) == 1:
            stored["unused_columns"] = UNUSED_COLUMNS

    return _read(path, DRAFT_FORMAT, upgrade)


def run_record(path: Path, checkpoint: Path | None = None) -> Any:
    """With one of the run's checkpoints, the record also has all that a model card needs."""

    def upgrade(stored: Document) -> None:
        recipe = stored["recipe"]
        recipe.setdefault("rollout", {})["stepwise"] = False
        if stored.get("format", 1) < 3:
            stored["cuts_inputs"] = True
        if stored.get("format", 1) > 1:
            return
        stored["inputs"] = {INPUT_KEYS.get(k, k): value for k, value in stored["inputs"].items()}
        _state_defaults(stored)
        stored.setdefault("renames_loras", False)
        objective = recipe["train"]["objective"]
        stored["objective"] = stored.get("objective") or OBJECTIVE_TITLES.get(objective, objective)
        for name in ("judge", "second_judge", "test_judge"):
            if (judge := recipe.get(name)) and "response_format" not in judge:
                is_api = bool(judge.get("base_url"))
                asks_for_json = is_api and not judge.get("no_json_request")
                judge["prompt_file"] = judge.get("prompt_file") or ("builtin" if is_api else None)
                judge["response_format"] = "json_object" if asks_for_json else None
        if not recipe["data"].get("dev"):
            limit = recipe.get("eval", {}).get("limit")
            stored["dev_tasks"] = _evaluated_dev_tasks(path.parent, limit)
        if checkpoint and not stored.get("family"):
            stored |= _family_and_usage(stored, checkpoint)

    return _read(path, RUN_FORMAT, upgrade)


def charted_metrics(row: Document) -> Document:
    """A row of metrics.jsonl had no bounds, and held a mean however many videos were unjudged."""
    for key, failures in row.items():
        split, _, name = key.rpartition("/")
        is_open = name == "judge_failures" and 99 * failures > row.get(f"{split}/judged", inf)
        if is_open and f"{split}/pooled/overall_min" not in row:
            row = {
                k: v for k, v in row.items() if k.rsplit("/", 2)[0] != split or "overall" not in k
            }
    return row


def _evaluated_dev_tasks(run: Path, limit: int | None) -> list[str] | None:
    """With a limit, round 0 has only some of them, so dev is taken out of train as it was then."""
    file = run / "eval" / "round-0000" / "dev" / "evaluation.json"
    ids = [task["id"] for task in read_json(file, MAX_OWN_BYTES)["tasks"]] if file.exists() else []
    return ids if ids and len(ids) != limit else None


def _family_and_usage(record: Document, checkpoint: Path) -> Document:
    from labinstruct.models import families
    from labinstruct.models.adapter_files import adapter_files, tensor_names
    from labinstruct.models.hub import is_folder
    from labinstruct.models.registry import full_name
    from labinstruct.models.settings import GenerationSettings
    from labinstruct.models.usage import render_usage

    files = adapter_files(checkpoint)
    layers = {name.removesuffix(".lora_A.weight") for name in tensor_names(files[0])}
    known = [name for layer, name in FAMILY_BY_LAYER.items() if f"transformer.{layer}" in layers]
    if not known:
        raise InputError(f"{files[0]} is not an adapter that `train` wrote. Copy the run again.")
    # The template is read from the family's source, because importing that file needs torch.
    source = ast.parse(Path(families.__file__).with_name(f"{known[0]}.py").read_bytes())
    assignments = (each for each in source.body if isinstance(each, ast.Assign))
    [template] = [each.value for each in assignments if ast.unparse(each.targets[0]) == "USAGE"]
    recipe = record["recipe"]
    model = full_name(recipe["model"]["path"])
    commit = None if is_folder(model) else record["inputs"].get("model.path")
    settings = {key: recipe["eval"].get(key) for key in GenerationSettings.model_fields}
    usage = render_usage(
        ast.literal_eval(template), model, commit, GenerationSettings(**settings), len(files) > 1
    )
    return {"family": known[0], "usage": usage}


def _state_defaults(stored: Document) -> None:
    """The default settings had editions. In the first, every Wan model kept the area of 480p."""
    if (stored.pop("defaults", None) or 1) == 1:
        stored["same_area_families"] = ["wan"]


def _upgrade_judge(judge: Any) -> None:
    if isinstance(judge, dict):
        judge.setdefault("simulated", _kind_of(str(judge.get("caveat"))) == "simulated")
        if judge.get("prompt") == PAPERS_PROMPT:
            judge["papers_prompt"] = True


def _caveats(stored: list[Any]) -> list[Any]:
    caveats = [{"kind": _kind_of(c), "text": c} if isinstance(c, str) else c for c in stored]
    return [
        {"kind": "label", "text": each["text"].removesuffix(NOT_COMPARABLE)}
        if each.get("kind") == "not_comparable"
        else each
        for each in caveats
    ]


def _kind_of(sentence: str) -> str:
    return next((kind for words, kind in CAVEAT_KINDS.items() if words in sentence), "other")
