import json
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image, ImageDraw

from labinstruct import load_tasks
from labinstruct.eval.generating import why_no_video
from labinstruct.eval.judging import try_judge
from labinstruct.models.choosing import open_generator
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.settings import GenerationSettings, LoadingSettings
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.settings import JudgeSettings
from tests.support.data import edit_json, write_tasks
from tests.support.vendors import HANG_UP, KEY, Ark, DashScope, VendorServer

one_vendor = pytest.mark.parametrize("vendor", [Ark], indirect=True)


@pytest.fixture(params=[Ark, DashScope])
def vendor(request, monkeypatch):
    monkeypatch.setenv(request.param.key_variable, KEY)
    with VendorServer(request.param()) as running:
        yield running


@pytest.fixture
def out(tmp_path):
    return tmp_path / "videos"


@pytest.fixture
def command(vendor, data, out):
    places = ["--model", vendor.api.model, "--data", data, "--out", out]
    hosted = ["--hosted.base-url", vendor.url, "--hosted.poll-seconds", "0.001"]
    return ["generate", *places, *hosted, "--hosted.retries", "2"]


@pytest.fixture
def generate(cli, command):
    return lambda *flags: cli(*command, *flags)


def videos(out):
    return {video.parent.name: video.read_bytes() for video in sorted(out.glob("*/video.mp4"))}


def first(times, fault, then):
    """A handler that is faulty on its first calls."""
    faults = [fault] * times
    return lambda job: (faults.pop() if faults else then)(job)


def test_each_task_is_one_job_whose_video_is_kept_as_it_came(generate, vendor, out):
    result = generate()
    assert (result.status, "3 of 3 videos" in result.out) == (0, True)
    assert list(videos(out).values()) == [job.video for job in vendor.jobs.values()]
    assert vendor.keys_sent_to_storage == []
    meta = json.loads((out / "t2_L2/meta.json").read_text())
    assert (meta["seconds"], meta["task_seed"] % 2**31) == (
        12,
        vendor.jobs["job-2"].options["seed"],
    )

    vendor.log.clear()
    assert (generate().status, vendor.log) == (0, [])
    (out / "t1_L1/video.mp4").unlink()
    assert (generate().status, vendor.log) == (0, ["poll", "download"])


def test_the_vendor_is_asked_for_the_benchmarks_video_and_nothing_else(generate, vendor):
    generate()
    jobs = list(vendor.jobs.values())
    assert [job.options["duration"] for job in jobs] == [4, 12, 12]
    assert len({job.options["seed"] for job in jobs if 0 <= job.options["seed"] < 2**31}) == 3
    assert jobs[0].instruction == "fill the red beaker"
    model, own = {
        Ark: ("dreamina-seedance-2-0-260128", {"resolution": "480p", "generate_audio": False}),
        DashScope: ("wan3.0-video", {"resolution": "480P", "audio": False, "prompt_extend": False}),
    }[type(vendor.api)]
    assert jobs[0].model == model
    assert jobs[0].options.items() >= (own | {"ratio": "adaptive", "watermark": False}).items()


def test_other_settings_reach_the_vendor_and_are_labelled(generate, vendor):
    flags = ["--hosted.resolution", "720p", "--hosted.model-id", "fast", "--level", "L1"]
    result = generate("--frames", 5 * vendor.api.fps, *flags)
    [job] = vendor.jobs.values()
    assert (job.options["duration"], job.options["resolution"].lower()) == (5, "720p")
    assert job.model == "fast"
    assert "fast, 720p, 5 s" in result.err


@one_vendor
@pytest.mark.parametrize("size", [(832, 480), (60, 100), (200, 460), (6100, 2900)])
def test_a_photo_of_any_shape_is_sent_within_limits_and_undistorted(generate, vendor, data, size):
    photo = Image.new("L", size)
    ImageDraw.Draw(photo).circle((size[0] / 2, size[1] / 2), min(size) / 3, fill=255)
    photo.save(data / "first_frames/t1_L1.jpg")
    generate("--level", "L1")
    sent = vendor.jobs["job-1"].photo
    assert 300 <= min(sent.size) <= max(sent.size) <= min(6000, 2.5 * min(sent.size))
    left, top, right, bottom = sent.convert("L").point(lambda value: value > 128).getbbox()
    assert right - left == pytest.approx(bottom - top, rel=0.02)
    assert (sent.size == size) is (size == (832, 480))


@one_vendor
def test_a_panorama_that_would_be_cropped_is_refused(generate, vendor, data):
    Image.new("L", (400, 1300)).save(data / "first_frames/t2_L2.jpg")
    result = generate()
    assert (result.status, "t2_L2" in result.err, vendor.log) == (2, True, [])


@one_vendor
def test_the_same_name_on_another_server_is_another_model(generate, vendor):
    generate("--level", "L1")
    with VendorServer(Ark()) as other:
        result = generate("--hosted.base-url", other.url)
    assert (result.status, vendor.url in result.err, other.log) == (2, True, [])


@one_vendor
@pytest.mark.parametrize("jobs", [1, 2])
def test_as_many_jobs_are_in_flight_as_asked(generate, vendor, jobs):
    generate("--hosted.jobs", jobs)
    changes = [{"submit": 1, "download": -1}.get(event, 0) for event in vendor.log]
    assert max(sum(changes[:end]) for end in range(len(changes))) == jobs


@one_vendor
def test_bad_input_is_refused_before_anything_is_submitted(generate, vendor, data, monkeypatch):
    fps = vendor.api.fps
    results = {
        f"use {4 * fps}": generate("--frames", 4 * fps + 1),
        f"--frames is {31 * fps}": generate("--frames.L2", 31 * fps),
        "--steps is 30": generate("--steps", 30),
        "--fps is 16": generate("--fps", 16),
        "--height is 480": generate("--height", 480, "--width", 832),
        "resolution is '4k'": generate("--hosted.resolution", "4k"),
        "takes no adapter": generate("--lora", data),
        "--offload would have no effect": generate("--offload", "all"),
        "--hosted.base-url, ": generate("--model", data),
        "no login or query": generate("--hosted.base-url", f"{vendor.url}?key={KEY}"),
    }
    monkeypatch.setenv(vendor.api.key_variable, f"{KEY}\nmore")
    results["characters that no key has"] = generate()
    monkeypatch.delenv(vendor.api.key_variable)
    results[f"{vendor.api.key_variable} is not set"] = generate()
    for message, result in results.items():
        assert (result.status, message in result.err, KEY in result.err) == (2, True, False), result
    assert vendor.log == []


def test_wan_has_no_default_server(cli, data, out, monkeypatch):
    monkeypatch.delenv(DashScope.key_variable, raising=False)
    result = cli("generate", "--model", "wan3.0", "--data", data, "--out", out)
    assert (result.status, "needs --hosted.base-url" in result.err) == (2, True)


def test_a_wrong_key_stops_the_run_and_is_not_shown(generate, vendor, monkeypatch):
    monkeypatch.setenv(vendor.api.key_variable, "sk-the-wrong-key")
    result = generate()
    assert (result.status, vendor.log) == (2, ["submit"])
    assert "Bearer <key> is wrong" in result.err
    monkeypatch.setenv(vendor.api.key_variable, KEY)
    assert generate().status == 0


@one_vendor
def test_a_key_that_the_vendor_quotes_reaches_no_file(generate, vendor, out):
    vendor.on_submit = first(1, lambda _: vendor.api.error(400, "Bad", KEY), vendor.accept)
    result = generate()
    written = b"".join(file.read_bytes() for file in out.glob("*/*"))
    assert b"Bad: <key>" in written
    assert KEY.encode() not in written + (result.out + result.err).encode()


@pytest.mark.parametrize("why", ["empty_account", "spending_limit"])
def test_an_empty_account_stops_the_run_but_strands_no_paid_job(generate, vendor, out, why):
    status, code = getattr(vendor.api, why)
    vendor.on_submit = first(1, vendor.accept, lambda _: vendor.api.error(status, code))
    result = generate()
    assert (result.status, code in result.err, vendor.log.count("submit")) == (2, True, 2)
    assert list(videos(out)) == ["t1_L1"]
    vendor.behave()
    assert (generate().status, len(vendor.jobs)) == (0, 3)


def test_an_account_that_runs_dry_during_a_job_stops_the_run(generate, vendor, out):
    api, (_, code) = vendor.api, vendor.api.empty_account
    vendor.on_poll = first(1, lambda job: api.state(job.id, api.failed, code=code), vendor.progress)
    assert (generate("--hosted.jobs", 2).status, len(vendor.jobs)) == (2, 2)
    assert list(videos(out)) == ["t2_L2"]


@pytest.mark.parametrize("when", ["submit", "poll"])
def test_moderation_fails_one_task_and_a_rerun_picks_it_up(generate, vendor, data, out, when):
    api, task = vendor.api, load_tasks(data)[0]
    status, code = api.moderation
    if when == "submit":
        vendor.on_submit = first(1, lambda _: api.error(status, code), vendor.accept)
    else:
        vendor.on_poll = first(1, lambda j: api.state(j.id, api.failed, code=code), vendor.progress)
    result = generate()
    assert (result.status, list(videos(out))) == (1, ["t2_L2", "t3_L2"])
    assert code in why_no_video(out, task)
    assert f"Failed: t1_L1: {why_no_video(out, task)}" in result.err

    assert (generate().status, vendor.log.count("submit")) == (0, 4)
    assert {file.name for file in out.glob("t1_L1/*")} == {"job.json", "meta.json", "video.mp4"}


def test_passing_faults_are_retried_at_no_cost(generate, vendor, out):
    api = vendor.api
    vendor.on_submit = first(2, lambda _: api.error(*api.busy), vendor.accept)
    vendor.on_poll = first(1, lambda _: HANG_UP, first(1, lambda _: (502, b"<p>"), vendor.progress))
    vendor.on_download = first(1, lambda job: (200, job.video[:-99]), vendor.serve)
    assert generate().status == 0
    assert list(videos(out).values()) == [job.video for job in vendor.jobs.values()]


@one_vendor
def test_retries_are_bounded(generate, vendor):
    vendor.on_submit = lambda _: vendor.api.error(*vendor.api.busy)
    assert (generate("--level", "L1").status, vendor.log) == (1, ["submit"] * 3)
    vendor.behave()
    assert generate().status == 0


@one_vendor
def test_a_server_that_is_down_leaves_nothing_in_doubt(generate, vendor):
    with VendorServer(vendor.api) as closed:
        pass
    result = generate("--hosted.base-url", closed.url)
    assert (result.status, "cannot be reached" in result.err) == (1, True)
    assert generate().status == 0


@one_vendor
@pytest.mark.parametrize(
    "answer",
    [lambda: HANG_UP, lambda: time.sleep(1), lambda: (500, {}), lambda: (200, b"<p>")],
    ids=["dropped", "timed out", "server error", "no id"],
)
def test_a_submission_in_doubt_waits_for_the_user(generate, vendor, out, answer):
    vendor.on_submit = first(1, lambda job: vendor.accept(job) and answer(), vendor.accept)
    for result in (generate("--hosted.timeout", 0.5), generate()):
        assert (result.status, len(vendor.jobs), len(videos(out))) == (1, 3, 2)
        assert f'set "id" in {out / "t1_L1/job.json"}' in result.err
    edit_json(out / "t1_L1/job.json", lambda job: job.update(id="job-1"))
    assert (generate().status, len(vendor.jobs)) == (0, 3)
    assert videos(out)["t1_L1"] == vendor.jobs["job-1"].video


@one_vendor
def test_a_service_that_returns_nothing_is_not_paid_for_every_task(generate, vendor, tmp_path):
    data = write_tasks(tmp_path / "more", "t", ["L1"] * 6)
    vendor.on_submit = lambda job: vendor.accept(job) and HANG_UP
    result = generate("--data", data)
    assert (result.status, len(vendor.jobs), result.err.count("Not submitted")) == (1, 3, 3)
    vendor.behave()
    assert (generate("--data", data).status, len(vendor.jobs)) == (1, 6)


@pytest.mark.thorough
@one_vendor
@pytest.mark.parametrize(
    ("stop", "during", "status"),
    [(signal.SIGKILL, "submit", 1), (signal.SIGINT, "submit", 1), (signal.SIGKILL, "poll", 0)],
)
def test_a_restart_never_pays_twice(generate, command, vendor, out, stop, during, status):
    def interrupt(job):
        vendor.accept(job)
        process.send_signal(stop)
        process.wait()

    setattr(vendor, f"on_{during}", interrupt)
    process = subprocess.Popen(
        [sys.executable, "-m", "labinstruct", *command],
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.wait(60) in (-stop, 130)
    vendor.behave()
    assert (generate().status, len(vendor.jobs), len(videos(out))) == (status, 3, 3 - status)


@one_vendor
def test_two_runs_in_one_folder_do_not_both_submit(generate, command, vendor):
    others = []

    def start_another_run(job):
        another = [sys.executable, "-m", "labinstruct", *command, "--level", "L2"]
        others.append(subprocess.run(another, capture_output=True, text=True))
        return vendor.accept(job)

    vendor.on_submit = first(1, start_another_run, vendor.accept)
    assert (generate().status, len(vendor.jobs)) == (0, 3)
    assert "Another command is writing" in others[0].stderr


@one_vendor
@pytest.mark.parametrize(
    ("handler", "fault", "message"),
    [
        ("on_poll", lambda job: (503, {}), "HTTP 503"),
        ("on_poll", lambda job: Ark().state(job.id, "queued"), "unfinished after"),
        ("on_download", lambda job: (200, job.video[:-99]), "not a whole MP4"),
        ("on_download", lambda job: (200, b"<p>Sign in</p>"), "not a whole MP4"),
        ("on_download", lambda job: (200, job.video.replace(b"moov", b"junk")), "not a whole MP4"),
        ("on_download", lambda job: (403, b""), "link has expired"),
    ],
)
def test_a_job_that_cannot_be_collected_is_kept(generate, vendor, out, handler, fault, message):
    setattr(vendor, handler, fault)
    result = generate("--level", "L1", "--hosted.wait-minutes", 0.005)
    assert (result.status, message in result.err, videos(out)) == (1, True, {})
    vendor.behave()
    assert (generate("--level", "L1").status, len(vendor.jobs)) == (0, 1)


def test_a_forgotten_job_is_paid_for_again_only_at_the_users_word(generate, vendor, out):
    vendor.on_poll = lambda job: vendor.api.forgotten(job.id)
    for result in (generate("--level", "L1"), generate("--level", "L1")):
        assert f"To pay for another, remove {out / 't1_L1/job.json'}" in result.err
    assert len(vendor.jobs) == 1
    vendor.behave()
    (out / "t1_L1/job.json").unlink()
    assert (generate("--level", "L1").status, len(vendor.jobs)) == (0, 2)


@one_vendor
def test_a_job_is_not_collected_under_other_settings(generate, vendor, out):
    vendor.on_poll = lambda _: (503, {})
    generate("--level", "L2")
    vendor.log.clear()
    results = {
        "resolution '480p', not '720p'": generate("--hosted.resolution", "720p"),
        "submitted with seed": generate("--seed", 1),
        "submitted with base_url": generate("--hosted.base-url", f"{vendor.host}/other"),
    }
    edit_json(out / "t3_L2/job.json", lambda job: job.update(format=2))
    results["Upgrade labinstruct"] = generate()
    (out / "t3_L2/job.json").write_text("")
    results["job.json is not valid JSON"] = generate()
    for message, result in results.items():
        assert (result.status, message in result.err) == (2, True), result.err
    assert vendor.log == []


@one_vendor
def test_a_hosted_model_needs_no_torch(command, out):
    program = [sys.executable, "-X", "importtime", "-m", "labinstruct"]
    imports = subprocess.run([*program, *command], capture_output=True, text=True).stderr.split()
    assert ("httpx2" in imports, "torch" in imports) == (True, False)
    assert len(videos(out)) == 3


@one_vendor
def test_the_judges_trial_is_as_long_and_large_as_the_vendors_video(vendor, data, server):
    hosting = Hosting(base_url=vendor.url)
    generator = open_generator(
        vendor.api.model, GenerationSettings(), None, LoadingSettings(), hosting
    )
    task = load_tasks(data)[0]
    Image.new("RGB", (1920, 1080)).save(task.first_frame)
    with Evaluator(JudgeSettings(model="vlm", base_url=server.url).open(), 1) as evaluator:
        try_judge(evaluator, [(task, generator.params(task))])
    [trial] = server.requests
    assert (len(trial.images), trial.images[0].height, vendor.log) == (16, 480, [])


@pytest.mark.thorough
@one_vendor
def test_eval_scores_a_hosted_model_and_says_why_a_task_has_no_video(
    cli, command, vendor, server, out
):
    evaluate = ["eval", *command[1:], "--judge.model", "vlm", "--judge.base-url", server.url]
    assert (cli(*evaluate, "--dry-run", "--json").json["videos"], vendor.log) == (3, [])
    vendor.on_submit = first(1, lambda _: vendor.api.error(*vendor.api.moderation), vendor.accept)
    result = cli(*evaluate, "--json")
    assert (result.status, result.json["coverage"]) == (1, {"judged": 2, "total": 3})
    assert result.json["unjudged"] == {
        "t1_L1": (out / "videos/t1_L1/video.failed").read_text()[:-1]
    }
    assert cli(*evaluate, "--json").json["coverage"] == {"judged": 3, "total": 3}
