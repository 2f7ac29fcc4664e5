from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image

from labinstruct import ChecklistReward, load_tasks
from labinstruct.data.task import Dimension, Task
from labinstruct.sim import SimJudge, world
from labinstruct.sim.data import scenarios, write_data
from labinstruct.sim.demonstrations import Fault, add_fault
from labinstruct.sim.judge import NoisyJudge
from labinstruct.sim.labs import HARD, Effort
from labinstruct.sim.questions import checklist
from labinstruct.video.clip import Clip
from labinstruct.video.likeness import Gallery, Thumbnail
from labinstruct.video.sampling import sample


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab") / "data"
    write_data(folder, seed=0)
    return folder


@pytest.fixture(scope="module")
def level_2(lab):
    pairs = zip(load_tasks(lab / "test"), scenarios(0), strict=False)
    return [(task, scenario) for task, scenario in pairs if task.level == "L2"][:20]


def judge(pairs, make_video):
    tasks, videos = zip(*((task, make_video(scenario)) for task, scenario in pairs), strict=True)
    return ChecklistReward(SimJudge())(tasks, videos, fps=world.FPS).scores


def test_the_test_set_is_shaped_like_the_benchmark(lab):
    tasks = load_tasks(lab / "test")
    assert [task.level for task in tasks] == ["L1"] * 101 + ["L2"] * 103
    assert all({item.dimension for item in task.checklist} == set(Dimension) for task in tasks)


def test_no_bench_is_in_two_splits_or_among_the_demonstrations(lab):
    tasks = [task for split in ("train", "dev", "test") for task in load_tasks(lab / split)]
    assert len({task.photo().tobytes() for task in tasks}) == len({t.id for t in tasks}) == 780
    everything = list(islice(scenarios(0), len(tasks) + Effort().clips))
    assert len({scenario.bench.wall for scenario in everything}) == len(everything)


def test_the_leak_guard_tells_benches_apart_that_differ_in_one_tone_of_one_tile():
    """So it passes the demo's splits on every seed."""
    for scenario in islice(scenarios(0), 20):
        walls = [np.array(scenario.bench.wall) for _ in range(13)]
        for index, wall in enumerate(walls[1:]):
            wall.flat[index] = 40 if wall.flat[index] == 90 else 90
        benches = (replace(scenario.bench, wall=tuple(map(tuple, wall))) for wall in walls)
        own, *others = (Thumbnail.of(Image.fromarray(world.render(b, [])[0])) for b in benches)
        assert Gallery(others).find(own) == ([], [])


def test_the_reference_clips_score_100(cli, lab, tmp_path):
    dev = ["--data", lab / "dev"]
    cli("judge", *dev, "--videos", lab / "dev/video_clips", "--out", tmp_path, "--model", "sim")
    scores = cli("score", *dev, "--verdicts", tmp_path, "--json").json
    assert (scores["coverage"]["judged"], scores["pooled"]["overall"]) == (64, 100)
    assert "not LabInstruct benchmark results" in scores["notes"][0]


@pytest.mark.parametrize(
    ("fault", "lowered"),
    [
        (Fault.NONE, set()),
        (Fault.OMITTED, {"action_fidelity", "state_correctness"}),
        (Fault.WRONG_BEAKER, {"action_fidelity", "state_correctness"}),
        (Fault.MISORDERED, {"action_fidelity"}),
        (Fault.NO_RESULT, {"state_correctness"}),
        (Fault.NO_PIPETTE, {"action_fidelity", "physical_plausibility"}),
        (Fault.SPILL, {"safety_gate"}),
    ],
)
def test_each_fault_lowers_its_own_dimensions(level_2, fault, lowered):
    scores = judge(
        level_2,
        lambda scenario: world.render(scenario.bench, add_fault(scenario.steps, fault, Random(0))),
    )
    for metric in scores.keys() - {"core", "completion", "overall"}:
        assert list(scores[metric] < 1) == [metric in lowered] * len(level_2), metric


def test_a_vanished_beaker_and_a_changed_wall_are_seen(level_2):
    def other_wall(scenario):
        video = world.render(scenario.bench, scenario.steps)
        video[5:, :6] += 60
        return video

    vanished = judge(
        level_2, lambda j: world.render(j.bench, add_fault(j.steps, Fault.VANISHED, None))
    )
    assert (vanished["object_consistency"] < 1).all()
    assert not judge(level_2, other_wall)["scene_gate"].any()


@pytest.mark.parametrize("spoil", [lambda v: v[::-1], lambda v: v[[0] * 9], np.zeros_like])
def test_reversed_frozen_and_blank_videos_score_zero(level_2, spoil):
    assert not judge(level_2, lambda j: spoil(world.render(j.bench, j.steps)))["overall"].any()


@pytest.fixture(scope="module")
def hard():
    """Level 2 tasks of the hard lab's test set, each with its scenario."""
    return [
        (Task(f"t{s.number}", s.level, "", tuple(checklist(s.bench, s.steps)), Path()), s)
        for s in islice(scenarios(0, HARD), 101, 131)
    ]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_hard_labs_held_out_instructions_occur_in_no_other_split(seed):
    splits = defaultdict(set)
    for each in islice(scenarios(seed, HARD), 780 + HARD.effort.clips):
        if each.level == "L2":
            splits[each.split].add(world.instruction(each.bench, each.steps))
            assert len({step.beaker for step in each.steps}) < len(each.steps) == 4
    learnt = splits["train"] | splits["pretraining"]
    assert len(splits["test"]) > 50
    assert not splits["test"] & (learnt | splits["dev"])
    assert not splits["dev"] & learnt


@pytest.mark.thorough
def test_in_the_hard_lab_only_every_step_in_its_order_scores_100(hard):
    def overalls(change):
        return judge(hard, lambda s: world.render(s.bench, change(s.steps)))["overall"]

    assert (overalls(list) == 1).all()
    for n in range(4):
        assert (overalls(lambda steps, n=n: steps[:n] + steps[n + 1 :]) < 0.5).all()
    assert (overalls(lambda steps: [steps[1], steps[0], *steps[2:]]) < 0.5).all()


def test_the_noisy_judge_repeats_its_errors_and_leans_towards_yes(hard):
    pairs = Counter()
    for task, scenario in hard:
        for steps in (scenario.steps, scenario.steps[:1]):
            frames = sample(Clip(world.render(scenario.bench, steps), world.FPS))
            exact, noisy, again = (j().answer(task, frames) for j in (SimJudge, *[NoisyJudge] * 2))
            assert noisy == again
            pairs.update((e.verdict, n.verdict) for e, n in zip(exact, noisy, strict=True))
    assert 0.2 < pairs["no", "yes"] / (pairs["no", "yes"] + pairs["no", "no"]) < 0.4
    assert 0.01 < pairs["yes", "no"] / (pairs["yes", "yes"] + pairs["yes", "no"]) < 0.06


def test_the_simulated_judge_gives_no_score_to_real_questions(data, lab):
    [video, *_] = (lab / "dev/video_clips").iterdir()
    result = ChecklistReward(SimJudge())(load_tasks(data)[:1], [video])
    assert "only the simulated lab's questions" in result.failures[0]
