"""A user's code is known together with the user's own files that it imports."""

import sys
from importlib import import_module, reload

import pytest

from labinstruct import ChecklistReward, load_tasks
from labinstruct.plugins import code_fingerprint, load_object, own_part, same_code
from tests.support.data import numbered_frames

FILES = {
    "term.py": """
import json
from math import floor as rounded
from lab_tools import limits
WEIGHTS = {}
WEIGHTS.update(a=1)
def term():
    from lab_late import FACTOR
    return rounded(limits.LIMIT * FACTOR * WEIGHTS["a"])
def unrelated():
    return "one"
if __name__ == "__main__":
    print("a test")
""",
    "lab_tools/__init__.py": "",
    "lab_tools/limits.py": "from .base import BASE\nLIMIT = BASE + 1  # a comment",
    "lab_tools/base.py": "BASE = 1.5",
    "lab_tools/unused.py": "OTHER = 1",
    "lab_late.py": "FACTOR = 1",
}
JUDGE = """
from labinstruct.reward import Answer, Identity
from lab_late import FACTOR

class Mine:
    identity = Identity(model="mine")

    def answer(self, task, frames):
        return [Answer(item, "yes" if FACTOR == 1 else "no") for item in task.checklist]
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    for name, text in (FILES | {"lab_judge.py": JUDGE}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    def replace(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new))

    yield replace
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "old", "new", "value"),
    [
        ("lab_tools/limits.py", "+ 1", "+ 2", 3),
        ("lab_tools/base.py", "1.5", "3.5", 4),
        ("lab_late.py", "1", "2", 5),
        ("term.py", "floor", "ceil", 3),
        ("term.py", "a=1", "a=2", 5),
        ("lab_tools/limits.py", "a comment", "another", 2),
        ("lab_tools/unused.py", "1", "2", 2),
        ("term.py", '"one"', '"two"', 2),
        ("term.py", "a test", "another", 2),
        ("term.py", "import json", "import os", 2),
    ],
)
def test_a_fingerprint_changes_just_when_the_result_may(edit, tmp_path, file, old, new, value):
    path = f"{tmp_path}/term.py:term"
    before = code_fingerprint(path, "key")
    assert load_object(path, "key")() == 2
    edit(file, old, new)
    after = code_fingerprint(path, "key")
    assert load_object(path, "key")() == value
    assert same_code(before, after) == (value == 2)
    assert same_code(own_part(before), after)  # a record of only the definitions still matches


def test_a_judge_whose_helper_was_edited_reuses_nothing(cli, edit, data, videos, tmp_path):
    def judge(out):
        flags = ["--model", f"{tmp_path}/lab_judge.py:Mine", "--cache", tmp_path / "cache"]
        return cli("judge", "--data", data, "--videos", videos, "--out", tmp_path / out, *flags)

    assert judge("a").status == 0
    edit("lab_late.py", "1", "2")
    assert "other code" in judge("a").err
    assert judge("b").status == 0
    scores = cli("score", "--data", data, "--verdicts", tmp_path / "b", "--json").json
    assert scores["pooled"]["overall"] == 0


def test_a_judge_object_is_known_by_its_class_and_not_by_the_rest_of_its_script(
    edit, data, tmp_path
):
    def reward():
        judge = reload(import_module("lab_judge")).Mine()
        judging = ChecklistReward(judge, cache=tmp_path / "cache")
        return judging(load_tasks(data)[:1], [numbered_frames(4)], fps=4).rewards

    assert reward() == 1
    entries = set((tmp_path / "cache").rglob("*"))
    edit("lab_judge.py", "class Mine", "print('Hello')\nclass Mine")
    assert (reward(), set((tmp_path / "cache").rglob("*"))) == (1, entries)
    edit("lab_judge.py", "== 1", "== 22")
    assert reward() == 0
