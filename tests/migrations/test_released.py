"""What commits 4475d05 and a49dd27 wrote still opens, resumes and exports.

The scripts in tests/fixtures/ made the fixtures with those commits. These tests use only the
command line and the public names, and match only key words of messages, so that no refactoring has
a reason to edit them.
"""

import hashlib
import io
import json
import re
import shutil
import tarfile
import tomllib
from collections import Counter
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.fixtures.common import FOLDER, URL, ReplayingJudge, ScriptedJudge, as_flags, codec_digest
from tests.fixtures.every_key import RECIPE_KEYS

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = FIRST, SECOND = "4475d05", "a49dd27"
FIGURES_OF_A_RUN = {"round", "step", "train/reward", "dev/pooled/overall", "test/pooled/overall"}
WEIGHTS = "pytorch_lora_weights.safetensors"
MARKS = ("contaminated", "default steps", "simulated", "alarm")

each_release = pytest.mark.parametrize("release", RELEASES)
first_release = pytest.mark.parametrize("release", [FIRST])
second_release = pytest.mark.parametrize("release", [SECOND])


def folders(*of_both, of_second):
    cases = [(release, name) for release in RELEASES for name in of_both]
    return pytest.mark.parametrize(("release", "name"), cases + [(SECOND, n) for n in of_second])


@cache
def files_of(release):
    with tarfile.open(FIXTURES / release / "folders.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@pytest.fixture
def outputs(release):
    """The commands that the release ran, and what they printed."""
    return json.loads(files_of(release)["outputs.json"])


@pytest.fixture
def fill_in(tmp_path_factory, monkeypatch, server):
    """Enter an empty folder. Returns a function that replaces the placeholders in a text."""
    # Not tmp_path, whose name has the test's in it, and would put key words in the output.
    folder = tmp_path_factory.mktemp("released").resolve()
    monkeypatch.chdir(folder)
    return lambda text: text.replace(FOLDER, str(folder)).replace(URL, server.url)


@pytest.fixture
def released(release, cli, fill_in, server):
    """Unpack the released folders. Returns a function that runs a command among them."""
    for name, content in files_of(release).items():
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
def same_codecs(released, outputs):
    """Stored verdicts are tied to the bytes of the JPEGs that the judge saw."""
    if codec_digest("half/test1_L1/video.mp4") != outputs["codec_digest"]:
        pytest.skip("FFmpeg or Pillow gives other bytes here than where the fixtures were made")


def state_of(file):
    """A video that is generated again has the same bytes, so its time counts too."""
    return file.read_bytes(), file.stat().st_mtime_ns if file.suffix == ".mp4" else None


def contents(folder, *patterns):
    found = {}
    for pattern in patterns:
        files = [file for file in Path(folder).glob(pattern) if file.is_file()]
        assert files, f"{folder} has no {pattern}"
        found |= {file: state_of(file) for file in files}
    return found


def documents(folder, pattern):
    return {file: json.loads(content) for file, (content, _) in contents(folder, pattern).items()}


def changed(before):
    return [file for file, old in before.items() if not file.exists() or state_of(file) != old]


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


def assert_same_figures(found, stored, release, what=None):
    """Every key is still there, with the same number. Keys may be added and sentences reworded.

    The first release's intervals did not cover 95 %, so their bounds are exempt. So is the edition
    of the default settings, which no longer have editions.
    """
    assert key_paths(stored) - key_paths(found) <= {"origin.defaults"}, what
    figures = {
        path: leaf
        for path, leaf in leaves(stored).items()
        if leaf is None or isinstance(leaf, int | float)
        if {"format", "defaults"}.isdisjoint(path)
        if not (release == FIRST and leaf is not None and is_bound(path))
    }
    now = leaves(found)
    assert figures
    assert {path: now.get(path, "missing") for path in figures} == pytest.approx(figures), what


def assert_verdicts_kept(earlier):
    """They may gain a record of what made their videos, and lose nothing."""
    for file, stored in earlier.items():
        found = json.loads(file.read_bytes())
        kept = {key: stored[key] for key in stored.keys() - {"format", "video_origin"}}
        now = leaves(found)
        assert {path: now.get(path, "missing") for path in leaves(kept)} == leaves(kept), file
        assert found["video_origin"]["fingerprint"]


def remove_caches(folder):
    """A cache would hide a verdict that is not recognised."""
    caches = list(Path(folder).glob("**/.judge/cache"))
    assert caches
    for each in caches:
        shutil.rmtree(each)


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


NEWER_RUNS = ["art", "sft", "frozen", "final", "carved"]


@folders("grpo", "nft", "interrupted", of_second=[*NEWER_RUNS, "watched"])
def test_a_run_resumes_as_it_did_in_the_release(released, server, name):
    run = Path("runs", name)
    earlier_rows = rows(run / "metrics.jsonl")
    earlier = contents(run, "checkpoints/round-0001/*", "eval/*/*/verdicts/*.json")
    earlier |= contents(run, "eval/*/*/videos/**/*", ".judge/cache/**/*", "encodings/**/*")
    if name in ("grpo", "nft", "interrupted"):  # the others keep no rollouts
        earlier |= contents(run, "rollouts/*/step-0000[123]/**/*")
    run_id = json.loads((run / "run.json").read_bytes())["id"]
    judged = json.loads(Path(f"resumed/{name}-judge.json").read_bytes())
    server.respond = ReplayingJudge(judged)

    released(f"train {run}/recipe.toml --out {run} --train.rounds 2")

    assert changed(earlier) == []
    assert run_id in (run / "run.json").read_text()
    assert server.respond.asked == Counter(each["task"] for each in judged)
    found, stored = rows(run / "metrics.jsonl"), rows(f"resumed/{name}.jsonl")
    assert found[: len(earlier_rows)] == earlier_rows
    for row, stored_row in zip(found, stored, strict=True):
        assert row.keys() >= stored_row.keys()
        for key in stored_row.keys() & FIGURES_OF_A_RUN:
            assert row[key] == pytest.approx(stored_row[key])

    first, second = (run / f"checkpoints/round-000{number}" / WEIGHTS for number in (1, 2))
    expected = f"resumed/{name}.safetensors"
    assert distance(second, expected) < 0.01 * distance(first, expected)


@folders("watched", of_second=NEWER_RUNS)
def test_a_finished_run_has_nothing_left_to_do(released, server, name):
    run = Path("runs", name)
    kept = ("metrics.jsonl", "checkpoints/*/*", "eval/**/verdicts/**/*", "**/*.mp4")
    earlier = contents(run, *kept, *["eval/*/alarm.txt"] * (name == "watched"))
    remove_caches(run)
    released(f"train {run}/recipe.toml --out {run}")
    assert (server.requests, changed(earlier)) == ([], [])
    assert set(run.glob("**/*.mp4")) <= earlier.keys()


@each_release
def test_a_run_still_refuses_another_recipe(released, cli, server):
    result = cli("train", "recipe.toml", "--out", "runs/grpo", "--train.learning-rate", 0.5)
    assert (result.status, server.requests) == (2, [])
    assert "learning_rate" in result.err


@folders("grpo", "nft", of_second=NEWER_RUNS)
def test_a_run_exports_and_reports(released, outputs, name):
    run = Path("runs", name)
    earlier = contents(run, "**/*")
    earlier.pop(run / "report.html", None)
    released(f"export {run} --out exported")
    assert distance(f"exported/{WEIGHTS}", run / "checkpoints/round-0001" / WEIGHTS) == 0
    card = Path("exported/README.md").read_text()
    snippet = card.split("```python")[1].split("```")[0]
    compile(snippet, "README.md", "exec")
    assert "WanImageToVideoPipeline.from_pretrained" in snippet
    assert "load_lora_weights" in snippet
    assert str(Path("model").resolve()) in snippet
    assert {"nft": "NFT", "art": "ART", "sft": "upervised"}.get(name, "GRPO") in card
    assert ("frozen" in snippet) == (name == "frozen")

    released(f"report {run} --out {run}/report.html")  # over the released page, for GRPO
    page = (run / "report.html").read_text()
    printed = outputs["results"].get(f"score --verdicts {run}")
    last = rows(run / "metrics.jsonl")[-1]
    overall = printed["pooled"]["overall"] if printed else last["test/pooled/overall"]
    assert f"{overall:.1f}" in card
    assert f"{overall:.1f}" in page
    split = "final" if name == "final" else "test"
    assert re.search(rf"eval/round-0001/{split}/videos/\w+/video.mp4", page)
    assert changed(earlier) == []


@pytest.mark.thorough
@each_release
def test_a_contaminated_run_resumes_without_the_flag_and_stays_marked(released):
    released("train runs/leaky/recipe.toml --out runs/leaky --train.rounds 2")
    assert Path("runs/leaky/checkpoints/round-0002/CONTAMINATED.txt").exists()
    assert marks_in(released("leaderboard runs/leaky:2").out) == ["contaminated"]


@each_release
def test_a_contaminated_export_marks_a_new_evaluation(released):
    released(
        "eval --model model --lora adapter --data data/test --level L1 --out new",
        *("--judge.model", "vlm", "--judge.base-url", URL),
    )
    assert marks_in(released("score --verdicts new").out) == ["contaminated"]


# Evaluations and ratings


@each_release
def test_results_give_the_released_figures_and_stay_as_they_were(
    released, cli, release, outputs, server
):
    earlier = contents(".", "**/*")
    for command, stored in outputs["results"].items():
        if "evals/best:best-of" in command:  # its one judge both chose and scored
            assert "--second-judge.model" in cli(*command.split()).err
            continue
        if command.endswith("evals/best"):
            del stored["best_of"]
        assert_same_figures(released(command, "--json").json, stored, release, command)
    assert (server.requests, changed(earlier)) == ([], [])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("result", "other", "marks"),
    [
        ("evals/base", "base", []),
        ("runs/grpo", "runs/nft", []),
        ("runs/leaky", "runs/grpo", ["contaminated"]),
        ("evals/tuned", "runs/grpo", ["contaminated"]),
        ("evals/custom", "evals/base", ["default steps"]),
        ("runs/custom", "runs/grpo", ["default steps"]),
        ("evals/sim", "copy", ["simulated"]),
        ("runs/watched", "runs/grpo", ["alarm"]),
    ],
)
@each_release
def test_results_keep_their_marks_and_get_no_other(released, result, other, marks):
    shutil.copytree("evals/sim", "copy")
    shutil.copytree("evals/base", "base")
    for command in ("score --verdicts", "leaderboard", f"compare {other}"):
        assert marks_in(released(command, result).out) == marks, command
    released(f"report {result} --out page.html")
    assert marks_in(Path("page.html").read_text()) == marks
    if result.startswith("runs/"):
        released(f"export {result} --out exported")
        assert marks_in(Path("exported/README.md").read_text()) == marks
        assert Path("exported/CONTAMINATED.txt").exists() == ("contaminated" in marks)


@each_release
def test_verdicts_are_marked_without_their_evaluation(released):
    for name, data, mark in [("tuned", "test", "contaminated"), ("sim", "sim", "simulated")]:
        shutil.copytree(f"evals/{name}/verdicts", data)
        assert marks_in(released(f"score --verdicts {data} --data data/{data}").out) == [mark]


@folders("base", "custom", "tuned", "bare", "sim", of_second=["best", "best-by-two", "frozen"])
def test_an_evaluation_that_is_run_again_keeps_its_work(
    released, release, outputs, same_codecs, server, name
):
    folder = Path("evals", name)
    earlier = contents(folder, "videos/**/video.mp4", "videos/**/meta.json")
    verdicts = documents(folder, "**/verdicts/**/*.json")
    stored = json.loads((folder / "scores.json").read_bytes())
    remove_caches(folder)
    command = outputs["evaluations"][name]
    if name == "best":  # it has no second judge
        command, _ = command.replace("--best-of", ""), stored.pop("best_of")
    released(command)
    assert (server.requests, changed(earlier)) == ([], [])
    assert_verdicts_kept(verdicts)
    found = json.loads((folder / "scores.json").read_bytes())
    assert_same_figures(found, stored, release)
    labels = re.sub(r"\d+ steps", "default steps", str(found["labels"]))  # it now has the value
    assert marks_in(f"{labels} {found['notes']}") == marks_in(str(stored["notes"]))


@second_release
def test_an_unfinished_evaluation_asks_only_for_the_missing_verdict(
    released, outputs, same_codecs, server
):
    earlier = contents("evals/unfinished", "videos/*/*")
    verdicts = documents("evals/unfinished", "verdicts/*.json")
    remove_caches("evals/unfinished")
    found = released(outputs["unfinished"], "--json").json
    assert (server.respond.asked, changed(earlier)) == ({"test1_L1": 1}, [])
    assert_verdicts_kept(verdicts)
    assert found["coverage"] == {"judged": 2, "total": 2}


@second_release
def test_judge_finds_the_verdicts_of_its_folder(released, outputs, same_codecs, server):
    [(command, stored)] = outputs["judge"].items()
    verdicts = documents("judged", "**/test*.json")
    remove_caches("judged")
    assert released(command, "--json").json["coverage"] == stored["coverage"]
    assert server.requests == []
    assert_verdicts_kept(verdicts)


@each_release
def test_the_judges_cache_still_answers(released, release, outputs, same_codecs, server):
    for file in Path("evals/base/verdicts").glob("*_L2.json"):
        file.unlink()
    found = released(outputs["evaluations"]["base"], "--json").json
    assert server.requests == []
    assert_same_figures(found, outputs["results"]["score --verdicts evals/base"], release)


class InterruptedAtOnce(io.StringIO):
    """The output of a user who presses Ctrl-C as soon as the page's URL appears."""

    def write(self, text):
        if "http://" in text:
            raise KeyboardInterrupt
        return super().write(text)


@each_release
def test_a_rater_finds_their_answers(released, cli):
    earlier = contents("ratings", "a/**/*")
    with redirect_stdout(InterruptedAtOnce()):
        result = cli("rate", "--out", "ratings", "--rater", "a")
    assert "12 of 12" in result.err
    assert changed(earlier) == []


@each_release
def test_generate_finishes_a_folder_with_the_released_videos(released):
    earlier = contents("half", "test1_L1/*")
    released("generate --model model --data data/test --out half --seed 3")
    assert changed(earlier) == []
    made, stored = Path("half/test2_L2"), Path("resumed/videos/test2_L2")
    error = np.abs(pixels(made / "video.mp4") - pixels(stored / "video.mp4")).mean()
    assert error < 3  # of 255; another seed gives about 20


# Audits and distilled judges


@second_release
def test_an_audit_that_is_run_again_asks_nothing(released, release, outputs, same_codecs, server):
    [(command, stored)] = outputs["audit"].items()
    remove_caches("audit")
    assert_same_figures(released(command, "--json").json, stored, release)
    assert server.requests == []


@pytest.fixture
def student(released, outputs):
    """Its fingerprint covers the path of its base model, so it is the one that it has here."""
    record = json.loads(Path("student/distilled.json").read_bytes())
    settings = json.dumps(record["settings"], separators=(",", ":")).encode()
    parts = Path("student/dataset.jsonl").read_bytes(), settings
    here = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
    for file in [Path("student/distilled.json"), *Path("by-student").glob("*.json")]:
        file.write_text(file.read_text().replace(record["origin"], here[:16]))


@second_release
def test_a_distilled_judge_is_not_trained_again(released, release, outputs, same_codecs, student):
    [(command, stored)] = outputs["distill"].items()
    weights = Path("student/adapter_model.safetensors")
    written = weights.stat().st_mtime_ns
    assert_same_figures(released(command, "--json").json, stored, release)
    assert weights.stat().st_mtime_ns == written


@second_release
def test_a_distilled_judge_keeps_its_verdicts_and_answers_as_before(
    released, outputs, same_codecs, student
):
    [command] = outputs["student"]
    verdicts = documents("by-student", "*.json")
    missing = verdicts.pop(file := Path("by-student/test2_L2.json"))["qa_results"]
    file.unlink()
    remove_caches("by-student")
    released(command)
    assert_verdicts_kept(verdicts)
    found = json.loads(file.read_bytes())["qa_results"]
    assert found == [pytest.approx(answer, abs=1e-3) for answer in missing]


# Authoring


@each_release
def test_author_asks_nothing_again_and_keeps_edits_and_approvals(
    released, outputs, same_codecs, fill_in, server
):
    earlier = contents("lab", "drafts/*/*", "*/checklists/*", "*/first_frames/*")
    specs = contents("lab", "*/specs/*")
    shutil.rmtree("lab/.judge")
    found, stored = released(outputs["author"]["command"]).json, outputs["author"]["output"]
    assert (server.requests, changed(earlier)) == ([], [])
    assert (found["placed"], found["approved"]) == (stored["placed"], ["a_0-1"])
    for file, (spec, _) in specs.items():
        assert json.loads(file.read_bytes()).items() >= json.loads(fill_in(spec.decode())).items()


@each_release
def test_a_drafted_task_can_be_approved(released):
    def model_labelled():
        return set(released("data check --data lab/train --json").json["model_labelled"])

    before = model_labelled()
    released("approve lab a_1-3")
    assert "a_0-1" not in before
    assert before ^ model_labelled() == {"a_1-3"}


# Recipes and dry runs


@pytest.mark.thorough
@first_release
def test_every_recipe_key_keeps_its_value_in_a_file_and_as_a_flag(released, fill_in):
    keys = json.loads(fill_in(json.dumps(RECIPE_KEYS)))
    Path("full.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in keys.items()))
    Path("empty.toml").touch()
    for arguments in (["full.toml"], ["empty.toml", *as_flags(keys)]):
        released("train", *arguments, "--out", "new")
        saved = leaves(tomllib.loads(Path("new/recipe.toml").read_text()))
        found = {key: saved.get(tuple(key.split("."))) for key in keys}
        assert found | {"format": keys["format"]} == keys
        Path("new/recipe.toml").unlink()


@each_release
def test_the_released_recipes_load(released, cli, server):
    """A dry run takes seconds. Being refused as another run's recipe shows as much, at once."""
    local = {
        "model.path": "model",
        "judge.base_url": server.url,
        **{f"data.{split}": f"data/{split}" for split in ("train", "dev", "test")},
        **{"rollout.height": 32, "rollout.width": 32, "rollout.frames": 5},
    }
    Path("negative-prompts").mkdir()  # which users fetch from the vendors
    for name in ("cosmos.json", "wan.txt"):
        Path("negative-prompts", name).write_text('{"avoid": "blur"}')
    for recipe, (text, _) in contents("recipes", "*.toml").items():
        tables = tomllib.loads(text.decode())
        frozen = {"model.frozen_lora": "frozen-lora"} if "frozen_lora" in tables["model"] else {}
        result = cli("train", recipe, "--out", "runs/grpo", *as_flags(local | frozen))
        rank = tables["lora"]["rank"]
        assert result.status == 2
        assert "runs/grpo" in result.err
        assert re.search(rf"lora\.rank\D+2\D+{rank}\b", result.err)


@pytest.mark.thorough
@first_release
def test_dry_runs_have_the_released_keys(released, outputs):
    for command, stored in outputs["dry_runs"].items():
        assert key_paths(stored) - key_paths(released(command, "--json").json) == set(), command
