"""The manual's examples work, it agrees with the code, and its links lead somewhere."""

import functools
import re
import shlex
import shutil
import tomllib
from dataclasses import replace
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest

from docs.generate_recipes import PAGE, generated_page
from examples.my_rewards import steady
from labinstruct.cli import COMMANDS
from labinstruct.data.task import Level
from labinstruct.schema import validate
from labinstruct.sim.data import SPLITS
from labinstruct.sim.demo import prepare_demo
from labinstruct.sim.labs import EASY, Effort
from labinstruct.train import train
from labinstruct.train.config import Recipe

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
# The README promises that an example which names this folder works after `make demo`.
DEMO = "runs/demo"


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, *languages):
    found = CODE_BLOCK.findall(page.read_text("utf-8"))
    return [(language, code) for language, code in found if language in languages]


def commands(script):
    """Yield the arguments of each call of labinstruct, also under a launcher."""
    for line in script.replace("\\\n", " ").splitlines():
        words = list(takewhile(lambda word: word != ">", shlex.split(line, comments=True)))
        if "labinstruct" in words and words[0] != "wandb":  # there, it names a project
            yield words[words.index("labinstruct") + 1 :]


def demo_examples(page):
    """Return the examples that run. Python has no placeholders, so all of it does."""
    return [
        (language, code)
        for language, code in blocks(page, "sh", "python")
        if language == "python" or (DEMO in code and any(commands(code)))
    ]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@for_each([*PAGES, ROOT / "CHANGELOG.md"])
def test_relative_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in prose(readme)] == []


def test_the_pages_that_other_files_name_exist():
    folders = ("benchmarks", "examples", "labinstruct", "launch", "recipes", "tests")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    texts = [file.read_text("utf-8") for file in files if file.suffix in (".py", ".toml", ".sh")]
    named = {page for text in texts for page in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.thorough
def test_every_command_of_the_manual_parses(cli, monkeypatch):
    for name in COMMANDS:
        module = import_module(f"labinstruct.cli.{name.replace(' ', '_')}")
        monkeypatch.setattr(module, "run", functools.wraps(module.run)(lambda *_, **__: 0))
    scripts = [code for page in PAGES for _, code in blocks(page, "sh")]
    results = {shlex.join(words): cli(*words) for code in scripts for words in commands(code)}
    assert len(results) > 50
    assert {line: result.err for line, result in results.items() if result.status} == {}


def test_every_toml_example_is_a_valid_part_of_a_recipe():
    [(_, smallest)] = blocks(PAGE, "toml")
    for page in PAGES:
        for _, code in blocks(page, "toml"):
            tables = tomllib.loads(smallest) | tomllib.loads(code)
            assert tables.keys() <= validate(Recipe, tables, page).model_fields_set


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's three rounds, with few tasks, small steps and a barely trained model."""
    out = tmp_path_factory.mktemp("demo")
    lab = replace(EASY, effort=Effort(clips=16, vae_steps=2, transformer_steps=2), sampling_steps=2)
    small = {"train.steps_per_round": 1, "rollout.tasks_per_step": 2, "rollout.group_size": 2}
    with pytest.MonkeyPatch.context() as patch:
        for split, tasks in {"test": 5, "dev": 3, "train": 8}.items():  # 5 give an interval
            patch.setitem(SPLITS, split, dict.fromkeys(Level, tasks))
        overrides = prepare_demo(out, 0, small | {"wandb.mode": "disabled"}, lab)
    train(lab.recipe, out=out, overrides=overrides)
    return out


@pytest.mark.thorough
@for_each([page for page in PAGES if demo_examples(page)])
def test_the_examples_run_in_order_after_the_demo(page, demo, cli, tmp_path, monkeypatch):
    shutil.copytree(demo, tmp_path / DEMO)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("labinstruct.sim.judge.FALSE_YES", 0.9)
    for language, code in demo_examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), {})
            continue
        for words in commands(code):
            if "teacher-videos" in words and words[0] == "eval":
                words += ["--judge.model", "sim-noisy"]  # `sim` passes no video of this model
            result = cli(*words)
            assert result.status == 0, f"labinstruct {shlex.join(words)}\n{result.err}"


def test_the_reference_of_recipe_keys_is_up_to_date():
    assert PAGE.read_text("utf-8") == generated_page(), "Run `make docs`."


def test_the_example_term_punishes_a_moving_background_but_not_work_on_the_bench():
    still = np.zeros((2, 16, 32, 3), np.uint8)
    working, moving = still.copy(), still.copy()
    working[1, 8:] = 255
    moving[1] = 255
    assert [steady(None, video, []) for video in (still, working, moving)] == [1, 1, 0.5]
