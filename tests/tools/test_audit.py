import json
import shutil
from itertools import count

import numpy as np
import pytest

from labinstruct import InputError
from labinstruct.eval.audit_folder import judge_fingerprint
from labinstruct.files import locked
from labinstruct.reward.judges.local import local_identity
from labinstruct.sim.data import write_data
from labinstruct.train.plan import Plan
from labinstruct.train.recipe_file import load_recipe
from labinstruct.train.stopping import check_settings
from labinstruct.video.sampling import sample
from tests.support.data import edit_json, frame_number, reply, write_video
from tests.support.server import completion, error

CONTROLS = [
    "frozen",
    "reversed",
    "shuffled",
    "cut",
    "scene_cut",
    "other_task",
    "looped",
    "restyled",
]


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("lab") / "data", seed=1)
    return folder / "dev"


@pytest.fixture
def audit(cli, dev, out, server):
    def run(*flags, data=dev, model="vlm"):
        url = ["--base-url", server.url, "--retries", 0] * (model == "vlm")
        return cli("audit", "--data", data, "--out", out, "--model", model, *url, "--json", *flags)

    return run


@pytest.mark.thorough
def test_the_simulated_judge_passes(audit, out):
    result = audit("--limit", 20, model="sim")
    assert (result.status, result.json["passed"], result.json["clips"]) == (0, True, 20)
    assert {name: c["caught"] for name, c in result.json["controls"].items()} == dict.fromkeys(
        CONTROLS, 1
    )
    assert result.json["controls"]["cut"]["interval"] == pytest.approx([0.8203, 1], abs=1e-4)
    assert (result.json["originals"]["overall"], result.json["noise"]["mean_change"]) == (100, 0)
    assert sum("_L2_" in path.name for path in out.glob("frozen/videos/*")) == 10
    assert json.loads((out / "audit.json").read_bytes()) == result.json


@pytest.mark.parametrize(("verdict", "originals"), [("yes", 100), ("no", 0)])
def test_a_judge_with_one_answer_fails(audit, server, verdict, originals):
    server.respond = lambda r: completion(reply(r.ids, **dict.fromkeys(r.ids, verdict)))
    result = audit("--limit", 4)
    assert (result.status, result.json["passed"]) == (0, False)
    assert {control["caught"] for control in result.json["controls"].values()} == {0}
    assert result.json["originals"]["overall"] == originals


@pytest.mark.thorough
def test_the_report_plays_the_clips_that_fooled_the_judge(audit, out, page):
    found = audit("--limit", 4, model="sim-lenient").json
    assert (found["controls"]["frozen"]["caught"], found["controls"]["scene_cut"]["caught"]) == (
        0,
        1,
    )
    page.goto((out / "report.html").as_uri())
    assert "failed" in page.locator("h1").inner_text()
    for name, control in found["controls"].items():
        assert page.locator(f"video[src^='{name}/']").count() == len(control["not_caught"])
    video = page.locator("video").last.element_handle()
    video.scroll_into_view_if_needed()
    page.wait_for_function("video => video.currentTime > 0", arg=video)


def test_what_each_control_shows_the_judge(audit, data, server):
    write_video(data / "video_clips/t1_L1.mp4", frames=9, fps=4)
    write_video(data / "video_clips/t2_L2.mp4", frames=18, fps=4)
    audit("--concurrency", 1, data=data)
    seen = [list(map(frame_number, r.images)) for r in server.requests if r.task == "t1_L1"]
    own, other = list(range(9)), list(range(18))
    scene_cut, looped, restyled = own[:4] + other[9:], own[:5] + own[:4], own
    for expected in (own, own, [0] * 9, own[::-1], own[:3], scene_cut, other, looped, restyled):
        seen.remove(expected)
    [shuffled] = seen
    assert sorted(shuffled) == own != shuffled and shuffled[0] == 0


def test_a_restyled_clip_keeps_only_its_first_frames_colours(audit, data, out):
    for task in ("t1_L1", "t2_L2"):
        write_video(data / f"video_clips/{task}.mp4", frames=4, fps=4)
    audit(data=data)
    frames = sample(out / "restyled/videos/t1_L1.mp4").images()
    marks = np.array([frame.getpixel((10, 50)) for frame in frames])
    assert marks == pytest.approx(np.array([(200, 60, 30), *[(32, 224, 32)] * 3]), abs=12)


def test_noise_is_measured_past_the_cache_and_paid_for_once(audit, server, tmp_path):
    asked = {}

    def says_no_the_second_time(request):
        again = next(asked.setdefault((request.task, *request.jpegs), count()))
        return completion(reply(request.ids, q01="no" if again else "yes"))

    server.respond = says_no_the_second_time
    flags = ["--limit", 2, "--cache", tmp_path / "cache"]
    found = audit(*flags).json
    assert found["noise"]["mean_change"] == 100
    assert any("judging again" in fault for fault in found["faults"])
    assert (audit(*flags).json, len(server.requests)) == (found, 20)
    assert "Give each judge its own --out" in audit("--limit", 2, model="sim").err


def test_a_failure_is_no_catch(audit, server):
    server.respond = lambda r: error(500) if len(r.jpegs) < 4 else completion(reply(r.ids))
    result = audit("--limit", 2)
    assert (result.status, result.json["passed"]) == (1, False)
    assert (result.json["controls"]["cut"]["caught"], len(result.json["unjudged"])) == (None, 2)


def test_a_judge_that_refuses_everything_neither_passes_nor_fails(audit, server, out):
    server.respond = lambda _: error(400, "At most 1 image")
    result = audit("--limit", 2)
    assert (result.status, result.json["passed"], result.json["outcome"]) == (
        1,
        False,
        "unfinished",
    )
    report = (out / "report.html").read_text()
    for text in (report, " ".join(result.json["notes"])):
        assert "nothing was judged" in text
        assert "At most 1 image" in text
        assert "The judge fails" not in text
    assert "<h2>Every corrupted clip" not in report


def test_a_second_command_on_the_folder_is_refused_while_the_audit_spends(audit, server, out):
    refusals = []

    def respond(request):
        try:
            with locked(out):
                pass
        except InputError as refusal:
            refusals.append(refusal)
        return completion(reply(request.ids))

    server.respond = respond
    assert audit("--limit", 1, "--concurrency", 1).status == 0
    assert len(refusals) == len(server.requests) > 0
    with locked(out):
        assert "Another command is writing" in audit("--limit", 1).err


def test_a_users_judge_is_recorded_without_its_folder(audit, out, tmp_path):
    (folder := tmp_path / "private").mkdir()
    (folder / "mine.py").write_text("from labinstruct.sim import SimJudge as Mine")
    assert audit("--limit", 1, model=f"{folder}/mine.py:Mine").status == 0
    assert "Audit of mine.py:Mine" in (out / "report.html").read_text()
    assert not any(b"private" in path.read_bytes() for path in out.rglob("*.*") if path.is_file())


def test_tasks_without_clips_and_broken_clips(audit, data):
    assert "at least two reference clips" in audit(data=data).err
    for task in ("t1_L1", "t2_L2", "t3_L2"):
        write_video(data / "video_clips" / f"{task}.mp4")
    (data / "video_clips/t2_L2.mp4").write_bytes(b"")
    edit_json(data / "specs/t2_L2_spec.json", lambda d: d.update(prompt_for_gen="Lend a clip."))
    result = audit(data=data)
    assert (result.status, result.json["controls"]["other_task"]["judged"]) == (1, 2)


def as_with_six_controls(out):
    for name in ("looped", "restyled"):
        shutil.rmtree(out / name)
        edit_json(out / "audit.json", lambda d, name=name: d["controls"].pop(name))
    shutil.rmtree(out / ".judge/cache")
    for key in ("judge", "judge_fingerprint", "borrowed_from"):
        edit_json(out / "audit.json", lambda d, key=key: d.pop(key))
    edit_json(out / "audit.json", lambda d: d.update(format=1))


def test_an_audit_with_six_controls_pays_only_for_the_other_two(audit, server, out):
    found = audit("--limit", 2).json
    as_with_six_controls(out)
    server.requests.clear()
    assert (audit("--limit", 2).json, len(server.requests)) == (found, 4)


@pytest.mark.thorough
def test_training_is_refused_unless_its_own_judge_passed_the_audit(audit, out, train, run):
    def refusal(model, *more):
        flags = ["--judge.model", model, "--judge.base-url", "", "--train.audit", out, *more]
        result = train(*flags)
        assert (result.status, run.path.exists()) == (2, False)
        return result.err

    assert "has no audit.json" in refusal("sim")
    audit("--limit", 1, model="sim")
    assert "is of sim, but the run's judge is sim-lenient" in refusal("sim-lenient")
    assert "the run's judge is sim (votes 3)" in refusal("sim", "--judge.votes", 3)
    as_with_six_controls(out)
    assert "lacks the controls looped and restyled" in refusal("sim")
    shutil.rmtree(out)
    audit("--limit", 1, model="sim-lenient")
    assert "did not pass" in (said := refusal("sim-lenient")) and "frozen" in said

    brief = ["--train.audit", out, "--train.steps-per-round", 1, "--eval.limit", 1]
    assert train(*brief, "--stop.failed-audit", "false").status == 0
    resumed = train(*brief, "--json")  # a begun run is marked, and not refused
    assert (resumed.status, "stop.failed_audit" in resumed.out) == (0, True)


def test_training_accepts_the_judge_that_passed(audit, out, recipe, tmp_path):
    audit("--limit", 1, model="sim")
    keys = {"judge": {"model": "sim", "base_url": ""}, "train.audit": out}
    assert check_settings(Plan.of(load_recipe(recipe, keys), tmp_path / "run")) == []


def test_a_local_judge_is_known_by_its_folder_however_that_is_typed(tmp_path, monkeypatch):
    for folder in ("a/judge", "b/judge"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    typed, resolved, other = (
        judge_fingerprint(local_identity(name))
        for name in ("a/judge/", str(tmp_path / "a/judge"), "b/judge")
    )
    assert typed == resolved != other
