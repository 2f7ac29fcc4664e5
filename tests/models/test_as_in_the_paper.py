"""Vendors' negative prompts, the weights' revision, and work begun under the first defaults."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT
from huggingface_hub import constants

from labinstruct.models.families import wan
from labinstruct.models.settings import GenerationSettings
from tests.support.data import edit_json
from tests.support.families import MODELS
from tests.support.hub import serve_hub
from tests.support.marks import slow_unless
from tests.support.runs import Run, assert_same_training

pytestmark = pytest.mark.thorough

MARK = "no negative prompt"
TEXT = "静态 blue, empty"
FIRST, SECOND = "1" * 40, "2" * 40
SHORT = ["--train.steps-per-round", 1, "--rollout.tasks-per-step", 1, "--eval.limit", 1]


@pytest.fixture
def evaluate(cli, data, server, tmp_path):
    def run(model, *flags, out="eval"):
        judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
        places = ["--model", model, "--data", data, "--out", tmp_path / out, "--level", "L1"]
        return cli("eval", *places, *judge, "--json", *flags)

    return run


def meta_of(folder):
    return json.loads(next(folder.rglob("meta.json")).read_text())


@pytest.fixture
def guided_wan(tiny, tmp_path, monkeypatch):
    """The real text is the vendor's to publish, so `TEXT` takes its place."""
    spec = wan.SPEC_5B
    ours = replace(spec.negative_prompt, sha256=hashlib.sha256(TEXT.encode()).hexdigest())
    monkeypatch.setattr(wan, "SPEC_5B", replace(spec, negative_prompt=ours))
    folder = shutil.copytree(tiny.folder("5b"), tmp_path / "guided")
    settings = folder / "generation.toml"
    settings.write_text(settings.read_text().replace("guidance = 1", "guidance = 5"))
    return folder


def test_a_result_is_marked_unless_it_has_the_vendors_negative_prompt(
    evaluate, guided_wan, tmp_path
):
    file = tmp_path / "wan.txt"
    file.write_text(f" {TEXT}\n\n", encoding="utf-8-sig", newline="\r\n")
    for out, flags in {
        "a": ["--negative-prompt-file", file],
        "b": ["--negative-prompt", TEXT],
    }.items():
        assert evaluate(guided_wan, *flags, out=out).json["labels"] == []
        assert meta_of(tmp_path / out)["negative_prompt"] == TEXT

    without, other = evaluate(guided_wan), evaluate(guided_wan, "--negative-prompt", "x", out="c")
    assert without.json["labels"] == [MARK]
    assert other.json["labels"] == ["own negative prompt"]


@pytest.fixture
def released_wan(guided_wan):
    """Like a released model, it has no generation.toml. Returns its flags."""
    (guided_wan / "generation.toml").unlink()
    return ["--height=32", "--width=32", "--frames=5", "--steps=2", "--text-tokens=8"]


def publish(github, text=TEXT):
    source = f"cfg.fps = 16\ncfg.sample_neg_prompt = '{text}'\ncfg.frames = 81\n"
    github[wan.SPEC.negative_prompt.path] = source.encode()


def test_the_vendors_prompt_is_downloaded_checked_and_cached(
    evaluate, guided_wan, released_wan, github, tmp_path, server, monkeypatch
):
    def refusal():
        result = evaluate(guided_wan, *released_wan, out="refused")
        assert (result.status, "--negative-prompt ''" in result.err) == (2, True)
        return result.err

    assert "HTTP 404" in refusal()
    assert "will need it" in evaluate(guided_wan, *released_wan, "--dry-run").out
    publish(github, "another text")
    assert "does not hold the text" in refusal()
    publish(github)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE" in refusal()
    assert server.requests == []

    assert MARK not in evaluate(guided_wan, *released_wan).json["labels"]
    github.clear()
    assert evaluate(guided_wan, *released_wan, out="cached").status == 0
    assert meta_of(tmp_path / "cached")["negative_prompt"] == TEXT
    next(tmp_path.glob("cache/*/negative-prompts/*")).write_text("damaged")
    assert "HTTP 404" in refusal()
    assert evaluate(guided_wan, *released_wan, "--samples", 2).status == 0  # it has its own


def test_no_prompt_is_needed_without_guidance_or_if_none_is_wanted(
    evaluate, guided_wan, released_wan, github, tmp_path
):
    assert evaluate(guided_wan, *released_wan, "--guidance", 1, out="unguided").status == 0
    (tmp_path / "empty.txt").write_text(" \n")
    empty = evaluate(guided_wan, *released_wan, "--negative-prompt-file", tmp_path / "empty.txt")
    assert (empty.status, "is empty" in empty.err) == (2, True)
    assert MARK in evaluate(guided_wan, *released_wan, "--negative-prompt", "").json["labels"]
    publish(github)
    assert evaluate(guided_wan, *released_wan, "--samples", 2).status == 0
    assert meta_of(tmp_path / "eval/videos/sample-2")["negative_prompt"] == ""


def test_a_run_that_was_begun_without_a_prompt_goes_on_without_one(
    train, run, guided_wan, released_wan, github
):
    tables = ("rollout", "eval")
    flags = [flag.replace("--", f"--{table}.") for table in tables for flag in released_wan]
    flags += ["--model.path", guided_wan, *SHORT]
    train(*flags, *(f"--{table}.negative-prompt=" for table in tables))
    for table in tables:
        edit_json(
            run.path / "run.json", lambda r, t=table: r["recipe"][t].update(negative_prompt=None)
        )
    publish(github)
    assert train(*flags, "--train.rounds", 2).status == 0
    assert meta_of(run.path / "eval/round-0002")["negative_prompt"] == ""


def test_a_json_file_becomes_the_line_that_nvidias_code_makes_of_it(tiny, tmp_path):
    (file := tmp_path / "neg_prompts.JSON").write_text('{\n  "subjects": [\n  "flou é"]\n}\n')
    settings = tiny.model("cosmos").complete(GenerationSettings(negative_prompt_file=str(file)))
    assert settings.negative_prompt == '{"subjects": ["flou \\u00e9"]}'


def test_a_run_needs_the_file_only_to_start_and_a_dry_run_not_at_all(
    cli, train, recipe, run, guided_wan
):
    recipe.write_text(recipe.read_text() + '[eval]\nnegative_prompt_file = "wan.txt"')
    flags = ["--model.path", guided_wan, *SHORT]
    notes = train(*flags, "--dry-run", "--json").json["notes"]
    assert "wan.txt is missing" in notes[0] and "negative prompt" not in str(notes[1:])
    refused = train(*flags)
    assert (refused.status, "wan.txt is missing" in refused.err) == (2, True)
    assert MARK in train(*flags, "--eval.negative-prompt", "", "--dry-run").out

    (recipe.parent / "wan.txt").write_text(TEXT, "utf-8")
    assert MARK not in train(*flags).err
    (recipe.parent / "wan.txt").unlink()
    assert (
        cli("train", run.path / "recipe.toml", "--out", run.path, "--train.rounds", 2).status == 0
    )
    assert meta_of(run.path / "eval" / "round-0002")["negative_prompt"] == TEXT


def test_ltx_takes_the_librarys_negative_prompt(evaluate, tiny, tmp_path):
    labels = evaluate(tiny.folder("ltx"), "--guidance", 3).json["labels"]
    assert meta_of(tmp_path / "eval")["negative_prompt"] == DEFAULT_NEGATIVE_PROMPT
    assert labels == ["guidance 3"]


@pytest.fixture(params=["ltx", "5b"])
def changed_model(request, tiny, tmp_path):
    """One whose defaults have changed, with flags that bring out the change."""
    folder = shutil.copytree(tiny.folder(request.param), tmp_path / "changed")
    if request.param == "ltx":
        settings = folder / "generation.toml"
        settings.write_text(settings.read_text().replace("width = 64", "width = 32"))
        return folder, {"guidance": 3}, {"negative_prompt": ""}
    (folder / "generation.toml").write_text("frames = 5\nsteps = 1\nguidance = 1\ntext_tokens = 8")
    return folder, {}, {"height": 608, "width": 608}


def as_first_released(record):
    del record["same_area_families"]
    record["format"] = 1


def test_an_evaluation_begun_under_the_first_defaults_keeps_them(evaluate, changed_model, tmp_path):
    model, settings, first_defaults = changed_model
    flags = [f"--{key}={value}" for key, value in settings.items()]
    evaluate(model, *flags, *(f"--{k.replace('_', '-')}={v}" for k, v in first_defaults.items()))
    edit_json(next(tmp_path.glob("eval/videos/*/meta.json")), as_first_released)
    assert evaluate(model, *flags, "--samples", 2).status == 0
    assert meta_of(tmp_path / "eval/videos/sample-2").items() >= first_defaults.items()


@pytest.mark.parametrize(
    "changed_model", ["ltx", pytest.param("5b", marks=pytest.mark.slow)], indirect=True
)
def test_a_run_begun_under_the_first_defaults_keeps_them(train, run, changed_model):
    model, settings, first_defaults = changed_model
    flags = [f"--eval.{key}={value}" for key, value in settings.items()] + SHORT
    flags += [
        "--model.path",
        model,
        "--rollout.steps",
        2,
        "--rollout.height=32",
        "--rollout.width=32",
    ]
    train(*flags, *(f"--eval.{k.replace('_', '-')}={v}" for k, v in first_defaults.items()))
    edit_json(run.path / "run.json", as_first_released)
    edit_json(
        run.path / "run.json", lambda r: r["recipe"]["eval"].update(dict.fromkeys(first_defaults))
    )
    assert train(*flags, "--train.rounds", 2).status == 0
    assert json.loads((run.path / "run.json").read_text())["same_area_families"] == ["wan"]
    assert meta_of(run.path / "eval/round-0002").items() >= first_defaults.items()


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """`commit` makes a revision of lab/model the newest in the Hub's cache, offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--lab--model"

    def commit(name, revision, weights):
        source = tiny.folder(name)
        ignore = None if weights else shutil.ignore_patterns("*.safetensors")
        snapshot = shutil.copytree(source, repository / "snapshots" / revision, ignore=ignore)
        for index in snapshot.glob("modular_model_index.json"):
            index.write_text(index.read_text().replace(str(source), "lab/model"))
        absent = repository / ".no_exist" / revision / "processor" / "config.json"
        absent.parent.mkdir(parents=True)
        absent.touch()  # as a download notes a file that it looked for
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(revision)

    return commit


@pytest.mark.parametrize("name", slow_unless(["5b"], MODELS[2:]))
def test_a_run_resumes_at_its_revision_after_a_new_commit(cli, train, run, hub, tmp_path, name):
    flags = ["--model.path", "lab/model", *SHORT, "--rollout.group-size", 2, "--train.rounds"]
    hub(name, FIRST, weights=True)
    unbroken = Run(tmp_path / "unbroken")
    assert train(*flags, 2, out=unbroken.path).status == train(*flags, 1).status == 0
    hub(name, SECOND, weights=False)
    result = train(*flags, 2)
    assert result.status == 0, result.err
    assert_same_training(unbroken, run, 2)

    assert "content of model.path changed" in train(*flags, 2, "--model.revision", SECOND).err
    cli("export", run.path, "--out", tmp_path / "adapter")
    assert f"revision = '{FIRST}'" in (tmp_path / "adapter" / "README.md").read_text()


def test_an_evaluation_resumes_at_its_revision_and_a_new_one_can_name_it(evaluate, hub, tmp_path):
    hub("5b", FIRST, weights=True)
    evaluate("lab/model")
    hub("5b", SECOND, weights=False)
    assert evaluate("lab/model", "--samples", 2).status == 0
    assert evaluate("lab/model", out="newest").status == 2
    assert evaluate("lab/model", "--revision", FIRST, out="named").status == 0
    assert meta_of(tmp_path / "named")["revision"] == FIRST


def test_a_folder_has_no_revision_to_choose(evaluate, tiny):
    assert "is a folder" in evaluate(tiny.folder("5b"), "--revision", "main").err


def test_a_gated_model_says_how_to_get_access(evaluate, tmp_path, monkeypatch):
    with serve_hub({}) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        result = evaluate("lab/gated")
    assert (result.status, "lab/gated is gated. Accept its terms" in result.err) == (2, True)
