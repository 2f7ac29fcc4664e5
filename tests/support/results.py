"""Tasks named as the official ones are, and verdicts as the official tools save them."""

from tests.support.data import IDS, ITEMS, reply, write_json

# Two clips from each of six sources: one of each level.
NAMES = [
    f"{n + 1:03}_L{n // 6 + 1}_{n % 6 + 1:03}_{'physics' if n % 6 < 4 else 'materials_science'}"
    for n in range(12)
]
ONE_CRITICAL_MISS = 100 * 0.5**0.25 / 2


def write_benchmark(folder, names=NAMES, items_of=lambda _: ITEMS):
    for number, name in enumerate(names):
        domain = "liquid_handling" + " | solid_handling" * (number < 3)
        spec = {"task_id": name, "prompt_for_gen": f"Do task {name[:3]}.", "domain": domain}
        write_json(folder / "specs" / f"{name}_spec.json", spec)
        items = [
            {"qa_id": f"q{n:02}", "dimension": kind, "importance": weight, "question": f"Q{n}?"}
            for n, (kind, weight) in enumerate(items_of(number), 1)
        ]
        write_json(folder / "checklists" / f"{name}_qa.json", {"items": items})
    return folder


def write_verdicts(folder, misses=None, judge="gpt-5.6-sol"):
    """`misses` holds verdicts other than yes, by position in NAMES."""
    for number, name in enumerate(NAMES):
        saved = {"task_id": name, "judge_model": judge, "judge_fps": 3.938, "judge_frames": 16}
        write_json(folder / f"{name}.json", saved | reply(IDS, **(misses or {}).get(number, {})))
    return folder


def zeros(*numbers):
    return {number: {"q01": "no"} for number in numbers}
