"""What `report` writes, replaces and removes. test_report_page.py uses the page in a browser."""

import shutil

import pytest

from labinstruct import InputError
from labinstruct.caveats import OTHER_INSTRUCTIONS
from labinstruct.eval.reader import Reader
from labinstruct.files import locked, read_json, write_json
from labinstruct.models.adapter_files import adapter_fingerprint
from labinstruct.report.html_report import write_report
from tests.support.data import reply, write_video
from tests.support.reports import files_in, linked_videos, text_of
from tests.support.results import NAMES, write_benchmark, write_verdicts, zeros
from tests.support.server import completion


@pytest.fixture
def report(cli, tmp_path, monkeypatch):
    """In a folder with the verdicts `a`, `b` and `c`, and one video of each."""
    monkeypatch.chdir(tmp_path)
    write_benchmark(tmp_path / "data")
    for number, model in enumerate("abc"):
        write_verdicts(tmp_path / model, zeros(0, 1, 2, 6, 7, 8))
        write_video(tmp_path / "outputs" / model / NAMES[0] / "video.mp4", frames=4 + number)
    return lambda *words: cli("report", *words, "--data", "data", "--videos", "outputs")


def test_missing_verdicts_do_not_pass_for_a_gain(report, tmp_path):
    for number in (0, 1, 6, 7):  # these score 0, so b's own mean is 75
        (tmp_path / "b" / f"{NAMES[number]}.json").unlink()
    assert report("a", "b").status == 0
    text = text_of(tmp_path / "report.html")
    assert "Overall: b (unchecked) minus a (unchecked)" in text
    assert "Pooled +0.0 Too little data to tell from noise 50.0 → 50.0 to 83.3 8/12 tasks" in text
    assert "Physics 25.0 25.0 to 75.0 8/8, 4/8" in text
    assert "on the videos judged in both a b Scored 0 2 2" in text


def test_the_headline_has_the_interval_of_compare(cli, report, tmp_path):
    write_verdicts(tmp_path / "b", zeros(0, 6, 11))
    report("a", "b")
    compared = cli("compare", "a", "b", "--data", "data", "--json").json
    low, high = compared["intervals"]["pooled"]["overall"]
    headline = f"Pooled +25.0 [{low:+.1f}, {high:+.1f}] Within noise 50.0 → 75.0"
    assert headline in text_of(tmp_path / "report.html")


@pytest.mark.parametrize("models", ["a", "ab", "abc"])
def test_one_level_gets_its_own_page_and_is_not_called_pooled(report, tmp_path, models):
    report(*models)
    whole = (tmp_path / "report.html").read_bytes()
    assert report(*models, "--level", "l2").out == "report-L2.html\n"
    assert "Pooled" in text_of(tmp_path / "report.html")
    assert "Pooled" not in text_of(tmp_path / "report-L2.html")
    assert (tmp_path / "report.html").read_bytes() == whole


@pytest.mark.parametrize("models", ["a", "ab", "abc"])
def test_each_caveat_stands_once_above_the_scores(report, tmp_path, models):
    (tmp_path / "a" / "CONTAMINATED.txt").write_text("Marked.")
    report(*models)
    top, rest = text_of(tmp_path / "report.html").split("The scores measure")
    for words in ("subset, or other data", "Contaminated: this model", "gpt-5.6-sol"):
        assert (top.count(words), rest.count(words)) == (1, 0)
    assert "subset or other data" not in top + rest


def test_each_model_is_shown_with_its_own_instruction(tmp_path):
    results = []
    for name in "ab":
        data = write_benchmark(tmp_path / "data" / name)
        spec = data / "specs" / f"{NAMES[0]}_spec.json"
        write_json(spec, read_json(spec) | {"prompt_for_gen": f"Pour {name}."})
        results += Reader(data).results(write_verdicts(tmp_path / name))
    with pytest.raises(InputError, match="a different instruction"):
        write_report(tmp_path / "report.html", "Two prompts", results)
    results[1] = results[1].with_caveats([OTHER_INSTRUCTIONS])
    write_report(tmp_path / "report.html", "Two prompts", results)
    text = text_of(tmp_path / "report.html")
    assert "a: Pour a. b: Pour b." in text
    assert "b (unchecked; other instructions) minus a (unchecked)" in text


def test_fewer_models_leave_only_their_own_videos_and_the_users_files(report, tmp_path):
    sent = tmp_path / "sent"
    report("a", "b", "c", "--out", sent)
    assert len(linked_videos(sent / "report.html")) == 3
    mine = {
        write_video(sent / name)
        for name in ("talk.mp4", "report_videos/talk.mp4", f"report_videos/1/{NAMES[0]}.mp4")
    }
    assert report("c", "--out", sent).status == 0
    [video] = linked_videos(sent / "report.html")
    assert video.read_bytes() == (tmp_path / "outputs/c" / NAMES[0] / "video.mp4").read_bytes()
    assert set(files_in(sent)) == {sent / "report.html", video, *mine}


def test_a_renamed_page_keeps_its_videos_until_it_is_removed(report, tmp_path):
    sent = tmp_path / "sent"
    report("a", "b", "--out", sent)
    kept = (sent / "report.html").rename(sent / "first.html")
    report("c", "--out", sent)
    assert [video.exists() for video in linked_videos(kept)] == [True, True]
    kept.unlink()
    report("c", "--out", sent)
    assert len(list(sent.rglob("*.mp4"))) == 1


def test_a_page_of_an_earlier_release_is_written_again(report, tmp_path):
    video = write_video(tmp_path / f"sent/report_videos/1/{NAMES[0]}.mp4")
    (tmp_path / "sent/report.html").write_text(
        f'<title>b · labinstruct</title><video src="report_videos/1/{NAMES[0]}.mp4"></video>'
    )
    assert report("a", "--out", "sent").status == 0
    assert "The scores measure" in text_of(tmp_path / "sent/report.html")
    assert video.exists()  # nothing tells it from a user's file


def test_a_users_page_is_not_overwritten(report, tmp_path):
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/report.html").write_text("mine")
    assert report("a", "--out", "sent").status == 2
    assert files_in(tmp_path / "sent") == {tmp_path / "sent/report.html": b"mine"}


def test_an_audits_page_is_replaced_only_by_its_own(cli, report, server, tmp_path):
    for name in NAMES[:2]:
        write_video(tmp_path / "data/video_clips" / f"{name}.mp4", frames=8, fps=4)
    audit = ["audit", "--data", "data", "--model", "vlm", "--base-url", server.url, "--out"]
    assert cli(*audit, "audit").status == 0
    before = files_in(tmp_path / "audit")
    refused = report("a", "--out", "audit")
    assert (refused.status, files_in(tmp_path / "audit")) == (2, before)
    assert "the audit's own report" in refused.err
    assert cli(*audit, "audit").status == 0

    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/report.html").write_text("mine")
    server.requests.clear()
    assert (cli(*audit, "sent").status, server.requests) == (2, [])


def test_a_folder_that_another_command_writes_to_is_refused(report, tmp_path):
    with locked(tmp_path / "a"):
        assert "Another command is writing" in report("a", "--out", "a").err
        assert report("a", "--out", "sent").status == 0
    assert not (tmp_path / "a/report.html").exists()
    assert not list(tmp_path.glob("sent/**/.*"))


@pytest.mark.thorough
def test_an_evaluations_page_is_replaced_only_by_its_own(cli, tiny_wan, data, server, tmp_path):
    judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
    evaluate = ["eval", "--model", tiny_wan(), "--data", data, "--level", "L1", *judge, "--out"]
    first, second = tmp_path / "first", tmp_path / "second"
    assert cli(*evaluate, first).status == 0
    assert f"Model {tiny_wan()}" in text_of(first / "report.html")
    shutil.copytree(first, second)
    assert cli("report", second, "--out", first).status == 2
    assert cli("report", first, second, "--out", first).status == 2
    (first / "report.html").unlink()
    assert cli("report", first).out == f"{first / 'report.html'}\n"
    assert cli(*evaluate, first).status == 0

    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/report.html").write_text("mine")
    server.requests.clear()
    assert (cli(*evaluate, tmp_path / "sent").status, server.requests) == (2, [])


@pytest.mark.thorough
def test_a_runs_page_shows_its_best_round_on_dev(cli, train, run, server, tmp_path):
    def worse_in_round_2(request):
        is_late = run.checkpoint(2).exists() and not request.task.startswith("train")
        return completion(reply(q01="no" if is_late else "yes"))

    server.respond = worse_in_round_2
    assert train("--train.rounds", 2, "--train.steps-per-round", 1).status == 0
    (run.path / "eval/round-0002/alarm.txt").write_text("Alarm: after the best round.\n")
    page = run.path / "report.html"
    assert cli("report", run.path).out == f"{page}\n"
    top = text_of(page).split("Curves Point at")[0]
    assert cli("leaderboard", run.path, "--json").json["models"][0]["model"] == "run:1"
    assert "Round 1 of 2, the best checkpoint on the dev set" in top
    assert "Pooled +0.0 Too little data to tell from noise 100.0 → 100.0" in top
    assert f"Adapter of Round 1 fingerprint {adapter_fingerprint(run.checkpoint(1))}" in top
    assert "LoRA rank 4, learning rate 0.01" in top
    assert top.count("also gave the reward") == top.count("Alarm: after the best round.") == 1
    assert {video.parts[-5] for video in linked_videos(page)} == {"round-0000", "round-0001"}

    for round_, says_so in ((0, False), (2, True)):
        cli("report", f"{run.path}:{round_}", "--out", tmp_path / "sent")
        assert ("also gave the reward" in text_of(tmp_path / "sent/report.html")) is says_so

    before = page.read_bytes()
    assert cli("report", run.path, "--level", "L2").out == f"{run.path / 'report-L2.html'}\n"
    assert cli("report", run.path, "--level", "L2", "--out", run.path).status == 2
    assert cli("report", f"{run.path}:2", "--out", run.path).status == 2
    assert cli("report", run.path / "rollouts", "--out", run.path).status == 2
    assert page.read_bytes() == before

    page.write_text("mine")
    resumed = train("--train.rounds", 2, "--train.steps-per-round", 1)
    assert (resumed.status, page.read_text()) == (0, "mine")
    assert "The report was not written" in resumed.err
