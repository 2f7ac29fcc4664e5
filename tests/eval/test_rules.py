"""The table of what must be equal. The commands' own tests show only that they consult it."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labinstruct import InputError
from labinstruct.eval import rules
from labinstruct.eval.spec import EvalSpec, differences
from labinstruct.reward import Identity

SYSTEM = {"model": "wan", "revision": "r1", "adapter": "a", "steps": 4}
TASK = {"instruction": "Pour.", "first_frame": "p", "height": 480, "checklist": "c", "video": "v"}
SPEC = EvalSpec(SYSTEM, seed=0, samples=1, judges=[Identity(model="vlm")], tasks={"t": TASK})


def in_system(**keys):
    return lambda spec: replace(spec, system={**spec.system, **keys})


def in_task(**keys):
    return lambda spec: replace(spec, tasks={**spec.tasks, "t": {**spec.tasks["t"], **keys}})


def in_judge(**keys):
    return lambda spec: replace(spec, judges=[spec.judges[0].model_copy(update=keys)])


OPERATIONS = (
    "REUSE_VIDEO",
    "REUSE_VERDICT",
    "REUSE_RESULT",
    "AVERAGE",
    "POOL",
    "COMPARE",
    "RANK",
    "AGREE",
)
# An x marks each operation that the change rules out, in the order of OPERATIONS.
CHANGES = {
    "weights": (in_system(revision="r2"), "x..xx..."),
    "adapter": (in_system(adapter="b"), "x..x...."),
    "settings": (in_system(steps=8), "x..xx..."),
    "a setting that one side lacks": (in_system(float8_weights=True), "x..xx..."),
    "the folder of the same weights": (in_system(model="moved"), "........"),
    "seed": (lambda spec: replace(spec, seed=1), "x......."),
    "samples": (lambda spec: replace(spec, samples=2), "..x.x..."),
    "judge": (in_judge(model="other"), ".xxxxxx."),
    "prompt": (in_judge(prompt="other"), ".xxxxxx."),
    "votes": (in_judge(votes=3), ".xxxxxx."),
    "tasks": (lambda spec: replace(spec, tasks={**spec.tasks, "u": TASK}), "....x.x."),
    "instruction": (in_task(instruction="Stir."), "x...xxx."),
    "photo": (in_task(first_frame="q"), "x...xxx."),
    "size": (in_task(height=720), "x...x..."),
    "checklist": (in_task(checklist="d"), ".xx.xxxx"),
    "video": (in_task(video="w"), "xx.....x"),
}


def ruled_out(one, other):
    return "".join(".x"[bool(getattr(rules, name).broken_by(one, other))] for name in OPERATIONS)


@given(st.lists(st.sampled_from(list(CHANGES)), unique=True, max_size=4))
def test_several_changes_rule_out_what_any_of_them_does(names):
    changed = SPEC
    for name in names:
        changed = CHANGES[name][0](changed)
    columns = zip("........", *(CHANGES[name][1] for name in names), strict=True)
    assert ruled_out(changed, SPEC) == ruled_out(SPEC, changed) == "".join(map(max, columns))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_rules_out_its_operations(name):
    change, row = CHANGES[name]
    assert ruled_out(change(SPEC), SPEC) == row


def test_what_one_side_does_not_state_is_not_compared():
    assert [*differences(SPEC, EvalSpec())] == [*differences(EvalSpec(tasks={"t": {}}), SPEC)] == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (in_system(steps=8), "was made with steps 8, not 4"),
        (in_judge(model="other"), "was judged by other, not by vlm"),
        (in_task(checklist="d"), "was judged on different checklists for t"),
        (CHANGES["tasks"][0], r"was evaluated on different tasks \(u\)"),
        (lambda spec: replace(spec, system={}), "was replaced or comes from another tool"),
    ],
)
def test_a_refusal_names_both_sides_the_field_and_the_remedy(change, words):
    with pytest.raises(InputError, match=f"^Unlike A, C {words}, so .* Part them.$"):
        rules.POOL.require_alike([("A", SPEC), ("B", SPEC), ("C", change(SPEC))], "Part them.")


def test_two_specs_differ_even_if_the_first_of_all_is_like_both():
    specs = [("A", EvalSpec()), ("B", SPEC), ("C", in_system(steps=8)(SPEC))]
    with pytest.raises(InputError, match="Unlike B, C was made with steps 8"):
        rules.AVERAGE.require_alike(specs, "")
