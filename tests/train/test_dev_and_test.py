"""Dev chooses the checkpoint, so it must be neither training data nor test data."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from labinstruct import InputError, load_tasks
from labinstruct.caveats import CHOSEN_BY_TEST
from labinstruct.data.leaks import Split
from labinstruct.data.splits import split_sources
from labinstruct.files import write_bytes
from labinstruct.train.plan import Plan
from labinstruct.train.recipe_file import load_recipe
from labinstruct.train.resuming import record_run
from labinstruct.video.clip import Clip
from tests.support.data import edit_json, edited, scene, write_tasks

CHOSEN = "Test chose the checkpoint"


@pytest.fixture
def without_dev(recipe, tmp_path):
    """Twenty training tasks, two from each source video."""
    recipe.write_text(recipe.read_text().replace('dev = "dev"\n', "").replace('"train"', '"many"'))
    write_tasks(tmp_path / "many", "m", ["L1", "L2"] * 10)
    for number, spec in enumerate(sorted(tmp_path.glob("many/specs/*"))):
        edit_json(spec, lambda keys, n=number: keys.update(source_video_id=f"video{n // 2}"))
    return recipe


def test_dev_is_carved_from_training_by_source_whatever_the_seed(without_dev, run):
    def splits(**keys):
        plan = Plan.of(load_recipe(without_dev, keys), run.path)
        return plan.training_tasks, plan.held_out["dev"]

    training, dev = splits()
    assert (len(training), len(dev)) == (16, 4)
    sources = [{task.spec["source_video_id"] for task in tasks} for tasks in (training, dev)]
    assert not sources[0] & sources[1]
    assert splits(seed=7) == (training, dev)
    assert len(splits(**{"data.dev_tasks": 2})[1]) == 2


def test_an_edited_copy_joins_its_original_unless_the_run_began_with_another_dev(
    without_dev, run, tmp_path
):
    def plan():
        return Plan.of(load_recipe(without_dev, {}), run.path)

    before = plan()
    original, copy = before.held_out["dev"][0], before.training_tasks[0]
    scene(1).save(original.first_frame)
    edited(scene(1)).save(copy.first_frame)
    dev = plan().held_out["dev"]
    assert (len(dev), original in dev) == (4, copy in dev)

    record_run(before)
    with pytest.raises(InputError, match="shares material"):
        plan()
    run.checkpoint(1).mkdir(parents=True)
    assert (plan().held_out, len(plan().leaks)) == (before.held_out, 1)


@pytest.mark.thorough
def test_a_run_without_a_dev_folder_trains_resumes_and_exports(
    cli, train, run, without_dev, tmp_path
):
    result = train()
    assert (result.status, "leaves 16 tasks to train on" in result.err) == (0, True)
    dev = json.loads((run.path / "eval/round-0001/dev/scores.json").read_text())
    assert not dev["tasks"].keys() & {task.name for task in run.path.glob("rollouts/*/*/*/*")}
    assert CHOSEN not in result.out + result.err
    assert train().status == cli("export", run.path, "--out", tmp_path / "export").status == 0


def test_tasks_of_one_source_cannot_be_divided(train, without_dev, tmp_path):
    for spec in tmp_path.glob("many/specs/*"):
        edit_json(spec, lambda keys: keys.update(source_video_id="one"))
    result = train()
    assert (result.status, "one source video" in result.err) == (2, True)


def film_recordings(data, views):
    """State no source, and move a beaker about on a few benches."""
    for number, file in enumerate(sorted(data.glob("specs/*"))):
        edit_json(file, lambda keys: keys.pop("source_video_id"))
        bench, left = scene(number % views), 20 + 14 * number
        ImageDraw.Draw(bench).rectangle((left, 70, left + 12, 110), "white")
        bench.save(data / "first_frames" / file.name.replace("_spec.json", ".jpg"))
    return {task.id: number % views for number, task in enumerate(load_tasks(data))}


def test_without_a_stated_source_a_view_stays_on_one_side(without_dev, run, tmp_path):
    view_of = film_recordings(tmp_path / "many", views=5)
    plan = Plan.of(load_recipe(without_dev, {}), run.path)
    ours, dev = ({view_of[t.id] for t in s} for s in (plan.training_tasks, plan.held_out["dev"]))
    assert (len(ours), len(dev), ours & dev) == (4, 1, set())


def test_the_files_of_a_moving_cameras_recording_stay_on_one_side(tmp_path):
    tasks = load_tasks(data := write_tasks(tmp_path / "pans", "p", ["L1"] * 9))
    for number, task in enumerate(tasks):
        wide = np.hstack([scene(number // 3 * 3 + n, (260, 120)) for n in range(3)])
        first = number % 3 * 192
        frames = np.stack([wide[:, x : x + 160] for x in range(first, first + 192, 12)])
        write_bytes(data / "video_clips" / f"{task.id}.mp4", Clip(frames, 8).to_mp4())
        Image.fromarray(frames[0]).save(task.first_frame)
    sides = [*map(split_sources(Split(tasks, data), 3, {}).get, (task.id for task in tasks))]
    assert sorted({*sides[n : n + 3]} == {"dev"} for n in (0, 3, 6)) == [False, False, True]
    assert sides.count("dev") == 3


def test_one_view_leaves_no_dev_until_its_sources_are_stated(without_dev, run, tmp_path):
    film_recordings(tmp_path / "many", views=1)
    with pytest.raises(InputError, match="`source` column"):
        Plan.of(load_recipe(without_dev, {}), run.path)
    for file in tmp_path.glob("many/specs/*"):
        edit_json(file, lambda keys: keys.update(source_video_id=keys["task_id"]))
    assert len(Plan.of(load_recipe(without_dev, {}), run.path).held_out["dev"]) == 4


def test_a_run_that_has_only_a_fingerprint_of_its_dev_tasks_keeps_them(without_dev, run, tmp_path):
    def plan():
        return Plan.of(load_recipe(without_dev, {"eval.limit": 1}), run.path)

    tasks = {task.id: task for task in load_tasks(tmp_path / "many")}
    first = plan()
    scene(1).save(tasks[first.dev_tasks[0]].first_frame)
    edited(scene(1)).save(first.training_tasks[0].first_frame)
    assert plan().dev_tasks != first.dev_tasks
    record_run(first)
    run.checkpoint(1).mkdir(parents=True)
    record_run(plan())
    edit_json(run.path / "run.json", lambda record: record.update(dev_tasks=None))
    assert (plan().dev_tasks, len(plan().leaks)) == (first.dev_tasks, 1)


@pytest.mark.parametrize("shared", [1, 2])
def test_dev_that_overlaps_test_is_refused_unless_the_run_has_trained(
    train, recipe, run, server, tmp_path, shared
):
    for name in ("1_L1.jpg", "2_L2.jpg")[:shared]:
        shutil.copy(*(tmp_path / f"{side}/first_frames/{side}{name}" for side in ("test", "dev")))
    result = train()
    assert (result.status, server.requests, run.path.exists()) == (2, [], False)
    assert "dev1_L1 and test's test1_L1" in result.err
    assert "--allow-leaks" in result.err
    run.checkpoint(1).mkdir(parents=True)
    assert CHOSEN_BY_TEST in Plan.of(load_recipe(recipe, {}), run.path).caveats


@pytest.mark.thorough
def test_every_result_says_when_dev_overlaps_test(cli, train, run, tiny_wan, server, tmp_path):
    [photo, _], [copy, _] = (sorted(tmp_path.glob(f"{s}/first_frames/*")) for s in ("test", "dev"))
    shutil.copyfile(photo, copy)
    trained, adapter = train("--allow-leaks"), tmp_path / "adapter"
    assert trained.status == cli("export", run.path, "--out", adapter).status == 0
    flags = ["--model", tiny_wan(), "--data", tmp_path / "test", "--out", tmp_path / "eval"]
    flags += ["--lora", adapter, "--judge.model", "vlm", "--judge.base-url", server.url]
    for text in (
        trained.out,
        cli("leaderboard", run.path).out,
        cli("compare", f"{run.path}:0", run.path).out,
        cli("eval", *flags).out,
        (run.path / "report.html").read_text(),
        (run.path / "eval/round-0001/test/scores.json").read_text(),
        (adapter / "README.md").read_text(),
    ):
        assert text.count(CHOSEN)
