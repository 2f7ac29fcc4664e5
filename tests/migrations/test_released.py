"""What commit 4475d05 wrote still opens, and what it accepted is still accepted.

tests/fixtures/make_4475d05.py made the fixtures with that commit. These tests use only the command
line and the public names, and match only key words of messages, so that no refactoring has a
reason to edit them.
"""

import functools
import json
import operator
import re
import shutil
import tarfile
import tomllib
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pytest
import tyro
from safetensors.numpy import load_file

import labinstruct
import labinstruct.sim
from tests.fixtures.common import (
    FOLDER,
    URL,
    ReplayingJudge,
    ScriptedJudge,
    as_flags,
    codec_digest,
    parameters,
)
from tests.support.rating import fetch, rating

FIXTURES = Path(__file__).parents[1] / "fixtures" / "4475d05"
INTERFACE = json.loads((FIXTURES / "interface.json").read_bytes())
with tarfile.open(FIXTURES / "folders.tar.xz") as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}
OUTPUTS = json.loads(FILES["outputs.json"])
WEIGHTS = "pytorch_lora_weights.safetensors"
MARKS = ("contaminated", "not comparable", "simulated", "alarm")


@pytest.fixture
def fill_in(tmp_path_factory, monkeypatch, server):
    """Enter an empty folder. Returns a function that replaces the placeholders in a text."""
    # Not tmp_path, whose name has the test's in it, and would put key words in the output.
    folder = tmp_path_factory.mktemp("released").resolve()
    monkeypatch.chdir(folder)
    return lambda text: text.replace(FOLDER, str(folder)).replace(URL, server.url)


@pytest.fixture
def released(cli, fill_in, server):
    """Unpack the released folders. Returns a function that runs a command among them."""
    for name, content in FILES.items():
        # Authored specs are fingerprinted. They stay as they are, as if the footage had moved.
        is_authored_spec = name.startswith("lab/") and name.endswith("_spec.json")
        if (FOLDER.encode() in content or URL.encode() in content) and not is_authored_spec:
            content = fill_in(content.decode()).encode()
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    server.respond = ScriptedJudge()

    def run(command, *arguments):
        result = cli(*map(fill_in, [*command.split(), *arguments]))
        assert result.status == 0, result.err
        return result

    return run


@pytest.fixture
def same_codecs(released):
    """Stored verdicts are tied to the bytes of the JPEGs that the judge saw."""
    if codec_digest("half/test1_L1/video.mp4") != OUTPUTS["codec_digest"]:
        pytest.skip("FFmpeg or Pillow gives other bytes here than where the fixtures were made")


def contents(folder, *patterns):
    found = {}
    for pattern in patterns:
        files = [file for file in Path(folder).glob(pattern) if file.is_file()]
        assert files, f"{folder} has no {pattern}"
        found |= {file: file.read_bytes() for file in files}
    return found


def changed(before):
    return [file for file, old in before.items() if not file.exists() or file.read_bytes() != old]


def leaves(document, path=()):
    if not isinstance(document, dict | list) or not document:
        return {path: document}
    items = document.items() if isinstance(document, dict) else enumerate(document)
    return {at: leaf for key, value in items for at, leaf in leaves(value, (*path, key)).items()}


def key_paths(document):
    """All the items of a list count as one."""
    named = [[key for key in path if isinstance(key, str)] for path in leaves(document)]
    return {".".join(path[: end + 1]) for path in named for end in range(len(path))}


def is_bound(path):
    return "intervals" in path or "interval" in path


def assert_same_figures(found, stored, what=None):
    """Every key is still there, with the same number. Keys may be added and sentences reworded.

    The bounds of intervals are exempt, because the released ones did not cover 95 %.
    """
    assert key_paths(stored) - key_paths(found) == set(), what
    figures = {
        path: leaf
        for path, leaf in leaves(stored).items()
        if leaf is None or (isinstance(leaf, int | float) and not is_bound(path))
    }
    now = leaves(found)
    assert figures
    assert {path: now.get(path, "missing") for path in figures} == pytest.approx(figures), what


def marks_in(text):
    return [mark for mark in MARKS if mark in text.casefold()]


def rows(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def distance(first, second):
    first, second = load_file(first), load_file(second)
    assert first.keys() == second.keys()
    return np.linalg.norm([np.linalg.norm(first[name] - second[name]) for name in first])


def pixels(video):
    with av.open(video) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return np.array(frames, float)


# Runs


@pytest.mark.parametrize("name", ["grpo", "nft", "interrupted"])
def test_a_run_resumes_as_it_did_in_the_release(released, server, name):
    run = Path("runs", name)
    earlier_rows = rows(run / "metrics.jsonl")
    earlier = contents(
        run,
        "checkpoints/round-0001/*",
        "eval/*/*/verdicts/*",
        "eval/*/*/videos/*/*",
        "rollouts/*/step-0000[123]/**/*",
        ".judge/cache/**/*",
        "encodings/**/*",
    )
    run_id = json.loads((run / "run.json").read_bytes())["id"]
    judged = json.loads(Path(f"resumed/{name}-judge.json").read_bytes())
    server.respond = ReplayingJudge(judged)

    released(f"train {run}/recipe.toml --out {run} --train.rounds 2")

    assert changed(earlier) == []
    assert json.loads((run / "run.json").read_bytes())["id"] == run_id
    assert server.respond.asked == Counter(each["task"] for each in judged)
    found, stored = rows(run / "metrics.jsonl"), rows(f"resumed/{name}.jsonl")
    assert found[: len(earlier_rows)] == earlier_rows
    for row, stored_row in zip(found, stored, strict=True):
        assert row.keys() >= stored_row.keys()
        for key in stored_row.keys() & {"round", "step", "train/reward", "test/pooled/overall"}:
            assert row[key] == pytest.approx(stored_row[key])

    first, second = (run / f"checkpoints/round-000{number}" / WEIGHTS for number in (1, 2))
    expected = f"resumed/{name}.safetensors"
    assert distance(second, expected) < 0.01 * distance(first, expected)


def test_a_finished_run_with_two_judges_has_nothing_left_to_do(released, server):
    kept = ("metrics.jsonl", "checkpoints/*/*", "eval/**/verdicts/*", "eval/*/alarm.txt")
    earlier = contents("runs/watched", *kept)
    released("train runs/watched/recipe.toml --out runs/watched")
    assert (server.requests, changed(earlier)) == ([], [])


def test_a_run_still_refuses_another_recipe(released, cli, server):
    result = cli("train", "recipe.toml", "--out", "runs/grpo", "--train.learning-rate", 0.5)
    assert (result.status, server.requests) == (2, [])
    assert "learning_rate" in result.err


@pytest.mark.parametrize(("name", "objective"), [("grpo", "GRPO"), ("nft", "NFT")])
def test_a_run_exports_and_reports(released, name, objective):
    run = Path("runs", name)
    released(f"export {run} --out exported")
    assert distance(f"exported/{WEIGHTS}", run / "checkpoints/round-0001" / WEIGHTS) == 0
    card = Path("exported/README.md").read_text()
    snippet = card.split("```python")[1].split("```")[0]
    compile(snippet, "README.md", "exec")
    assert "WanImageToVideoPipeline.from_pretrained" in snippet
    assert "load_lora_weights" in snippet
    assert str(Path("model").resolve()) in snippet
    assert objective in card

    released(f"report {run} --out {run}/report.html")  # over the released page, for GRPO
    page = (run / "report.html").read_text()
    overall = f"{rows(run / 'metrics.jsonl')[-1]['test/pooled/overall']:.1f}"
    assert overall in card
    assert overall in page
    assert "eval/round-0001/test/videos/test1_L1/video.mp4" in page


@pytest.mark.thorough
def test_a_contaminated_run_resumes_without_the_flag_and_stays_marked(released):
    released("train runs/leaky/recipe.toml --out runs/leaky --train.rounds 2")
    assert Path("runs/leaky/checkpoints/round-0002/CONTAMINATED.txt").exists()
    assert marks_in(released("leaderboard runs/leaky:2").out) == ["contaminated"]


def test_a_contaminated_export_marks_a_new_evaluation(released):
    released(
        "eval --model model --lora adapter --data data/test --level L1 --out new",
        *("--judge.model", "vlm", "--judge.base-url", URL),
    )
    assert marks_in(released("score --verdicts new").out) == ["contaminated"]


# Evaluations and ratings


def test_results_give_the_released_keys_and_figures(released):
    for command, stored in OUTPUTS["results"].items():
        assert_same_figures(released(command, "--json").json, stored, command)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("result", "other", "marks"),
    [
        ("evals/base", "ratings", []),
        ("runs/grpo", "runs/nft", []),
        ("runs/leaky", "runs/grpo", ["contaminated"]),
        ("evals/tuned", "runs/grpo", ["contaminated"]),
        ("evals/custom", "evals/base", ["not comparable"]),
        ("runs/custom", "runs/grpo", ["not comparable"]),
        ("evals/sim", "copy", ["simulated"]),
        ("runs/watched", "runs/grpo", ["alarm"]),
    ],
)
def test_results_keep_their_marks_and_get_no_other(released, result, other, marks):
    shutil.copytree("evals/sim", "copy")
    for command in ("score --verdicts", "leaderboard", f"compare {other}"):
        assert marks_in(released(command, result).out) == marks, command
    released(f"report {result} --out page.html")
    assert marks_in(Path("page.html").read_text()) == marks
    if result.startswith("runs/"):
        released(f"export {result} --out exported")
        assert marks_in(Path("exported/README.md").read_text()) == marks
        assert Path("exported/CONTAMINATED.txt").exists() == ("contaminated" in marks)


def test_verdicts_are_marked_without_their_evaluation(released):
    for name, data, mark in [("tuned", "test", "contaminated"), ("sim", "sim", "simulated")]:
        shutil.copytree(f"evals/{name}/verdicts", data)
        assert marks_in(released(f"score --verdicts {data} --data data/{data}").out) == [mark]


@pytest.mark.parametrize("name", OUTPUTS["evaluations"])
def test_an_evaluation_that_is_run_again_keeps_its_work(released, same_codecs, server, name):
    folder = Path("evals", name)
    earlier = contents(folder, "videos/**/video.mp4", "videos/**/meta.json")
    verdicts = contents(folder, "verdicts/**/*.json")
    stored = json.loads((folder / "scores.json").read_bytes())
    shutil.rmtree(folder / ".judge")  # its cache would hide a verdict that is not recognised
    released(OUTPUTS["evaluations"][name])
    assert (server.requests, changed(earlier)) == ([], [])
    for file, content in verdicts.items():  # they gain their videos' fingerprints, and lose nothing
        tied = json.loads(file.read_bytes())
        assert tied.pop("video_origin")["fingerprint"]
        assert tied == json.loads(content)
    found = json.loads((folder / "scores.json").read_bytes())
    assert_same_figures(found, stored)
    assert marks_in(str(found["notes"])) == marks_in(str(stored["notes"]))


def test_the_judges_cache_still_answers(released, same_codecs, server):
    for file in Path("evals/base/verdicts").glob("*_L2.json"):
        file.unlink()
    found = released(OUTPUTS["evaluations"]["base"], "--json").json
    assert server.requests == []
    assert_same_figures(found, OUTPUTS["results"]["score --verdicts evals/base"])


def test_a_rater_finds_their_answers(released):
    with rating("--out", "ratings", "--rater", "a") as url:
        assert json.loads(fetch(f"{url}videos")[1])["done"] == [True] * 12


def test_generate_finishes_a_folder_with_the_released_videos(released):
    earlier = contents("half", "test1_L1/*")
    released("generate --model model --data data/test --out half --seed 3")
    assert changed(earlier) == []
    made, stored = Path("half/test2_L2"), Path("resumed/videos/test2_L2")
    assert_same_figures(*(json.loads((f / "meta.json").read_bytes()) for f in (made, stored)))
    error = np.abs(pixels(made / "video.mp4") - pixels(stored / "video.mp4")).mean()
    assert error < 3  # of 255; another seed gives about 20


# Authoring


def test_author_asks_nothing_again_and_keeps_edits_and_approvals(
    released, same_codecs, fill_in, server
):
    earlier = contents("lab", "drafts/*/*", "*/checklists/*", "*/first_frames/*")
    specs = contents("lab", "*/specs/*")
    shutil.rmtree("lab/.judge")
    found, stored = released(OUTPUTS["author"]["command"]).json, OUTPUTS["author"]["output"]
    assert (server.requests, changed(earlier)) == ([], [])
    assert (found["placed"], found["approved"]) == (stored["placed"], ["a_0-1"])
    for file, spec in specs.items():
        assert json.loads(file.read_bytes()).items() >= json.loads(fill_in(spec.decode())).items()


def test_a_drafted_task_can_be_approved(released):
    def model_labelled():
        return set(released("data check --data lab/train --json").json["model_labelled"])

    before = model_labelled()
    released("approve lab a_1-3")
    assert "a_0-1" not in before
    assert before ^ model_labelled() == {"a_1-3"}


# Flags, recipe keys and names


class Parsed(Exception):
    pass


@pytest.fixture
def parses(cli, fill_in, monkeypatch):
    """Whether the parser takes these arguments. No command runs, for some would download."""
    parse = tyro.cli

    def parse_only(command, **options):
        @functools.wraps(command)
        def stop(*_, **__):
            raise Parsed

        return parse(stop, **options)

    def run(*arguments):
        try:
            cli(*map(fill_in, arguments))
        except Parsed:
            return True
        return False

    monkeypatch.setattr(tyro, "cli", parse_only)
    assert run("leaderboard"), "the command ran, so this fixture no longer replaces its body"
    return run


def arguments_of(flags):
    return [part for flag in flags.items() for part in flag if part is not None]


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_a_command_takes_every_released_flag(parses, name):
    command = INTERFACE["commands"][name]
    arguments = [*name.split(), *command["positional"], *arguments_of(command["flags"])]
    assert parses(*arguments)
    assert not parses(*arguments, "--no-such-flag")


def test_eval_accepts_the_values_of_its_released_flags(released):
    flags = INTERFACE["commands"]["eval"]["flags"]
    local = {flag: value for flag, value in flags.items() if not flag.startswith("--hosted.")}
    assert released("eval", *arguments_of(local)).json["requests"] > 0


@pytest.mark.thorough
def test_every_recipe_key_keeps_its_value_in_a_file_and_as_a_flag(released, fill_in):
    keys = json.loads(fill_in(json.dumps(INTERFACE["recipe_keys"])))
    Path("full.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in keys.items()))
    Path("empty.toml").touch()
    for arguments in (["full.toml"], ["empty.toml", *as_flags(keys)]):
        released("train", *arguments, "--out", "new")
        saved = leaves(tomllib.loads(Path("new/recipe.toml").read_text()))
        assert {key: saved.get(tuple(key.split("."))) for key in keys} == keys
        Path("new/recipe.toml").unlink()


def test_the_released_recipes_load(released, cli, server):
    """A dry run takes seconds. Being refused as another run's recipe shows as much, at once."""
    local = {
        "model.path": "model",
        "judge.base_url": server.url,
        **{f"data.{split}": f"data/{split}" for split in ("train", "dev", "test")},
        **{"rollout.height": 32, "rollout.width": 32, "rollout.frames": 5},
    }
    for recipe, text in contents("recipes", "*.toml").items():
        result = cli("train", recipe, "--out", "runs/grpo", *as_flags(local))
        rank = tomllib.loads(text.decode())["lora"]["rank"]
        assert result.status == 2
        assert "runs/grpo" in result.err
        assert re.search(rf"lora\.rank\D+2\D+{rank}\b", result.err)


@pytest.mark.thorough
def test_dry_runs_have_the_released_keys(released):
    for command, stored in OUTPUTS["dry_runs"].items():
        assert key_paths(stored) - key_paths(released(command, "--json").json) == set(), command


def test_the_public_names_are_still_there():
    assert set(labinstruct.__all__) >= set(INTERFACE["python"]["all"])
    with pytest.raises(labinstruct.InputError):
        labinstruct.load_tasks(FIXTURES)


@pytest.mark.parametrize("name", INTERFACE["python"]["signatures"])
def test_a_public_signature_only_gains_optional_parameters(name):
    stored = INTERFACE["python"]["signatures"][name]
    found = parameters(operator.attrgetter(name)(labinstruct))

    def by_position(signature):
        return [each for each in signature if each["kind"].startswith("POSITIONAL")]

    assert [each for each in stored if each not in found] == []
    assert by_position(found)[: len(by_position(stored))] == by_position(stored)
    added = [each for each in found if each not in stored and not each["kind"].startswith("VAR")]
    assert [each for each in added if "default" not in each] == []
