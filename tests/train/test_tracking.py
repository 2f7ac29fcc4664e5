"""What W&B gets from a run that was resumed offline, and then uploaded to a stand-in."""

import json
import subprocess
import sys
from base64 import b64encode
from hashlib import md5
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from labinstruct.runs.metrics_file import MetricsFile
from labinstruct.train.monitor.run_logger import RunLogger
from labinstruct.train.monitor.wandb_parts import EarlierParts, values_of, whole_records
from tests.support.data import edit_json
from tests.support.processes import start
from tests.support.runs import Run, arbitrary, write_setup
from tests.support.server import JudgeServer, completion
from tests.support.wandb_service import WandbService, media, records

pytestmark = pytest.mark.thorough

KEY = "sk-test-0123456789"
GPUS = 8


def with_reasons(request):
    answers = json.loads(arbitrary(request)[1]["choices"][0]["message"]["content"])
    for answer in answers["qa_results"]:
        answer["rationale"] = f"I looked at {answer['qa_id']}."
    return completion(answers, usage=(100, 10))


def pretend_gpus():
    build = RunLogger.__init__
    RunLogger.__init__ = lambda self, *given: build(self, *given[:-1], GPUS)


@pytest.fixture(scope="module")
def tracked(tmp_path_factory, tiny_wan):
    """Round 1 without a login, round 2 on eight GPUs, and a rerun that has nothing to do."""
    home = tmp_path_factory.mktemp("tracked")
    run = Run(home / "run")
    with JudgeServer() as server, WandbService() as service:
        server.respond = with_reasons
        recipe = write_setup(home, tiny_wan(), server.url)
        topics = {"discipline": "Biology", "domain": "Pipetting | p.H/x*"}
        edit_json(home / "test/specs/test1_L1_spec.json", lambda spec: spec.update(topics))
        command = ["train", recipe, "--out", run.path, "--wandb.mode", "auto"]
        command += ["--wandb.group", "trials", "--wandb.tags", "a, b"]
        environment = service.environment(home) | {"OPENAI_API_KEY": KEY}
        first = subprocess.run(
            [sys.executable, "-m", "labinstruct", *command, "--json"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert first.returncode == 0, first.stderr
        command += ["--train.rounds", 2]
        for _ in range(2):
            later = start(home / "log", *command, environment=environment, prepare=pretend_gpus)
            assert later.wait() == 0, later.output
        assert service.requests == []
        assert "ERROR" not in service.sync(run.path, home)
    return SimpleNamespace(home=home, run=run, first=first, service=service, judge=server)


def table_rows(tracked, key):
    tables = [media(tracked.run.path, row[key]) for row in tracked.service.history if key in row]
    return [dict(zip(t["columns"], row, strict=True)) for t in tables for row in t["data"]]


def test_without_a_login_wandb_is_offline_and_keeps_all_in_the_run(tracked):
    run, first = tracked.run.path, tracked.first
    assert json.loads(first.stdout)["coverage"]["judged"] == 2
    assert f"W&B is offline. To upload: wandb sync {run}/wandb/offline-run-*" in first.stderr
    assert "Weave" not in first.stderr
    described = records(run, "run")[0]
    assert (described.run_group, list(described.tags)) == ("trials", ["a", "b"])
    staged = list(tracked.home.rglob("artifacts/staging/*"))
    assert staged and all(run in file.parents for file in staged)
    assert not any(KEY.encode() in p.read_bytes() for p in run.rglob("*") if p.is_file())


def test_a_run_that_was_resumed_offline_is_uploaded_as_one_run_with_every_row(tracked):
    history = tracked.service.history
    assert tracked.service.ids == {json.loads((tracked.run.path / "run.json").read_text())["id"]}
    assert [row["round"] for row in history if "dev/judged" in row] == [0, 1, 2]
    assert [row["_step"] for row in history] == list(range(7))
    for ours, theirs in zip(tracked.run.rows, history, strict=True):
        assert theirs.items() >= ours.items()


def test_the_summary_has_the_chosen_round_the_costs_and_the_media_and_no_more(tracked, cli):
    run, summary = tracked.run, tracked.service.summary
    chosen = max(run.evaluations[1:], key=lambda row: row["dev/pooled/overall"])
    change = cli("compare", f"{run.path}:0", run.path, "--json").json["pooled"]["overall"]
    expected = {
        f"result/{name}/{view}/overall": row[f"test/{view}/overall"]
        for name, row in (("before", run.evaluations[0]), ("after", chosen))
        for view in ("L1", "L2", "pooled")
    }
    expected |= {"result/round": chosen["round"], "result/dev": chosen["dev/pooled/overall"]}
    expected |= {"result/split": "test", "result/gain": change, "round": 2, "step": 4}
    expected |= {key: value for key, value in run.rows[-1].items() if key.startswith("cost/")}
    figures = {k: v for k, v in summary.items() if not (k[0] == "_" or isinstance(v, dict))}
    assert figures == pytest.approx(expected)
    assert summary.keys() >= {"curves/overall", "curves/dimensions", "samples", "groups"}


def test_the_charts_span_all_parts_of_the_run(tracked):
    run, summary = tracked.run, tracked.service.summary
    assert summary["curves/overall"]["_type"] == "plotly-file"
    assert {row["test/paper_protocol"] for row in run.evaluations} == {0}
    for chart, name, key in [
        ("curves/overall", "test", "test/L1/overall"),
        ("curves/dimensions", "action fidelity", "dev/pooled/action_fidelity"),
    ]:
        line = next(e for e in media(run.path, summary[chart])["data"] if e["name"] == name)
        assert (line["x"], line["y"]) == ([0, 1, 2], [row[key] for row in run.evaluations])


def test_every_row_has_the_costs_so_far(tracked):
    rows = tracked.run.rows
    tokens = [row["cost/judge_tokens"] for row in rows]
    assert tokens == sorted(set(tokens))
    assert tokens[-1] == 110 * len(tracked.judge.requests)
    seconds = [sum(v for k, v in row.items() if k.startswith("time/")) - GPUS for row in rows[4:]]
    hours = [0] * 4 + [GPUS * sum(seconds[:count]) / 3600 for count in (1, 2, 3)]
    assert [row["cost/gpu_hours"] for row in rows] == pytest.approx(hours)


def test_scores_are_broken_down_by_discipline_and_domain(tracked):
    for row in tracked.run.evaluations:
        of_first = ["discipline/biology", "domain/pipetting", "domain/p_h_x_"]
        assert {row[f"test/{name}/overall"] for name in of_first} == {row["test/L1/overall"]}
        assert row["dev/discipline/unstated/overall"] == row["dev/pooled/overall"]


def test_overall_has_panels_by_round_and_the_details_have_none(tracked):
    metrics = {metric.name: metric for metric in records(tracked.run.path, "metric")}
    shown = {name: each.step_metric for name, each in metrics.items() if not each.options.hidden}
    assert shown.items() >= {"test/L2/overall": "round", "train/reward": "step"}.items()
    assert not shown.keys() & {"test/L2/overall_low", "train/L1/core", "test/judged"}
    assert metrics.keys() == {key for row in tracked.run.rows for key in row}


def test_the_tables_have_the_videos_their_rewards_and_the_judges_reasons(tracked):
    samples, groups = table_rows(tracked, "samples"), table_rows(tracked, "groups")
    assert [row["round"] for row in samples] == [0, 0, 1, 1, 2, 2]
    files = [file for file in tracked.run.path.rglob("rewards.json") if file.parent.name[-1] != "3"]
    stored = (group for file in files for group in json.loads(file.read_text())["groups"])
    used = [(v["reward"], v["advantage"]) for group in stored for v in group["videos"]]
    assert sorted((row["reward"], row["advantage"]) for row in groups) == sorted(used)
    histograms = filter(None, (r.get("train/reward_histogram") for r in tracked.service.history))
    assert [sum(each["values"]) for each in histograms] == [8] * 4
    for row in samples + groups:
        assert row["video"]
        assert (row["overall"] < 100) == bool(row["failed_questions"])
        for line in row["failed_questions"].splitlines():
            assert line == "{0} (no): Is {0} met? The judge: I looked at {0}.".format(line[:3])


def test_the_artifacts_are_the_export_and_the_scores_as_they_were(tracked, cli, tmp_path):
    run = tracked.run.path
    logged = {"model": [], "scores": []}
    for artifact in records(run, "artifact"):
        files = {entry.path: Path(entry.local_path) for entry in artifact.manifest.contents}
        logged.get(artifact.type, []).append(files)
        for entry in artifact.manifest.contents:
            assert b64encode(md5(files[entry.path].read_bytes()).digest()).decode() == entry.digest
    cli("export", run, "--out", tmp_path / "export")
    exported = [file for file in (tmp_path / "export").rglob("*") if file.is_file()]
    assert {name: file.read_bytes() for name, file in logged["model"][-1].items()} == {
        str(file.relative_to(tmp_path / "export")): file.read_bytes() for file in exported
    }
    assert len(list(run.glob("wandb/adapter-*"))) == 2  # the rerun made no copy
    assert logged["scores"][-1].keys() == {"metrics.jsonl"} | {
        f"eval/round-000{n}/{split}/scores.json" for n in range(3) for split in ("dev", "test")
    }


@settings(max_examples=25)
@given(share=st.floats(0, 1))
def test_a_part_that_is_cut_anywhere_is_mended_and_its_lost_rows_are_known(
    tracked, tmp_path_factory, share
):
    source = min(tracked.run.path.glob("wandb/offline-run-*/*.wandb"))
    file = tmp_path_factory.mktemp("wandb") / source.parent.name / source.name
    file.parent.mkdir()
    file.write_bytes(source.read_bytes()[: round(share * source.stat().st_size)])
    rows = MetricsFile(tracked.run.path / "metrics.jsonl").rows[:4]

    lost = EarlierParts(file.parents[1]).lost(rows)

    kept, end = whole_records(file) if file.exists() else ([], 0)
    assert end == (file.stat().st_size if file.exists() else 0)
    sent = [values_of(record.history.item) for record in kept if record.HasField("history")]
    assert lost == rows[len(sent) :]
