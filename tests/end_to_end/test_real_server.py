"""A pretrained vision-language model behind a real server, which the command itself starts."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from labinstruct import load_tasks
from tests.support.data import edit_json, scene, write_tasks, write_video
from tests.support.hub import serve_hub
from tests.support.llama import SMOLVLM, server_command
from tests.support.pipelines import transformer
from tests.support.processes import ON_CPU_AND_LOOPBACK, command_lines
from tests.support.runs import Run
from tests.support.wan_loras import seko_v1_repository, write_seko_v1
from tests.support.wheel import install_wheel


@pytest.mark.thorough
def test_under_a_schema_even_a_tiny_judge_gives_a_valid_verdict(cli, data, tmp_path):
    edit_json(data / "checklists/t1_L1_qa.json", lambda file: file.update(items=file["items"][:3]))
    write_video(tmp_path / "videos" / "t1_L1.mp4", frames=4)
    places = ["--videos", tmp_path / "videos", "--data", data, "--out", tmp_path / "out"]
    judge = ["--judge.model", SMOLVLM, "--judge.serve", shlex.join(server_command())]
    judge += ["--judge.temperature", 0, "--judge.retries", 0]
    result = cli("eval", *places, *judge, "--level", "L1", "--json")
    assert result.status == 0, result.err
    assert result.json["coverage"] == {"judged": 1, "total": 1}
    assert "1 requests" in result.err and "estimated" not in result.err


@pytest.mark.slow
def test_the_night_recipe_runs_with_a_real_planner_and_judge(cli, tiny_wan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, level in {"lab/train": "L2", "lab/dev": "L1", "data": "L2"}.items():
        tasks = write_tasks(tmp_path / folder, folder.removeprefix("lab/"), [level])
        [checklist] = tasks.glob("checklists/*")
        edit_json(checklist, lambda file: file.update(items=file["items"][2:3]))
    flags = ["--model.path", tiny_wan("a14b"), "--lora.rank", 4, "--wandb.mode", "disabled"]
    for table in ("rollout", "eval", "final-eval"):
        flags += [f"--{table}.height=32", f"--{table}.width=32", f"--{table}.text-tokens=512"]
    flags += ["--rollout.tasks-per-step", 1, "--rollout.group-size", 2]
    flags += ["--train.rounds", 1, "--train.steps-per-round", 1]
    flags += ["--seed", 1]  # the group then branches at the second of its two segments
    flags += ["--reward.terms", "passed_share=1,motion=1"]  # this judge may not tell two apart
    flags += ["--judge.model", SMOLVLM, "--judge.serve", shlex.join(server_command())]
    flags += ["--judge.concurrency", 1, "--judge.timeout", 3000, "--judge.retries", 0]
    flags += ["--model.frozen-lora", write_seko_v1(tmp_path / "pair", transformer())]
    result = cli("train", "wan2.2-night", "--out", "run", *flags)
    assert result.status == 0, result.err

    run = Run(tmp_path / "run")
    [group] = json.loads(next(run.path.rglob("rewards.json")).read_bytes())["groups"]
    plans = [json.loads(file.read_bytes()) for file in run.path.glob(".judge/cache/plans/*/*")]
    planned = {
        plan["segments"][1]["instruction"]: len(plan["segments"][1]["questions"]) for plan in plans
    }
    verdicts = [json.loads(file.read_bytes()) for file in run.path.glob("rollouts/**/0??.json")]
    assert (len(plans), group["task"]) == (2, "train1_L2, segment 2")
    assert [len(each["qa_results"]) for each in verdicts] == [planned[group["instruction"]]] * 2
    assert run.steps[0]["train/updates"] == 1
    for round_ in (0, 1):
        scores = json.loads((run.path / f"eval/round-{round_:04}/final/scores.json").read_bytes())
        assert (scores["coverage"]["judged"], "stepwise" in scores["labels"]) == (1, True)


@pytest.mark.slow
def test_the_main_job_runs_by_one_command_from_a_wheel(
    official, tiny_wan, server, tmp_path, capsys
):
    """The release has no first frames, so blobs of colour stand in for them."""
    site, work = install_wheel(tmp_path / "wheel"), tmp_path / "work"
    shutil.copytree(official, work / "data", copy_function=shutil.copyfile)
    (work / "data" / "first_frames").mkdir()
    for number, task in enumerate(load_tasks(work / "data")):
        scene(number).save(task.first_frame)
    write_tasks(work / "lab" / "train", "train", ["L1", "L2"])
    write_tasks(work / "lab" / "dev", "dev", ["L1"])
    tiny = ["--model.path", tiny_wan("a14b"), "--lora.rank", 4, "--rollout.group-size", 3]
    tiny += [
        f"--{table}.{side}=64" for table in ("rollout", "eval") for side in ("height", "width")
    ]
    tiny += ["--rollout.tasks-per-step", 4, "--train.updates-per-step", 4, "--eval.limit", 1]
    tiny += ["--eval.text-tokens", 512, "--final-eval.text-tokens", 512]
    tiny += ["--train.rounds", 1, "--train.steps-per-round", 1]
    judge = ["--judge.model", SMOLVLM, "--judge.serve", shlex.join(server_command())]
    judge += ["--judge.concurrency", 1, "--judge.timeout", 3000, "--judge.retries", 0]

    with serve_hub(
        {"a" * 40: seko_v1_repository(transformer())}, "lightx2v/Wan2.2-Lightning"
    ) as hub:
        variables = {"PYTHONPATH": str(site), "HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "hf")}
        environment = os.environ | ON_CPU_AND_LOOPBACK | variables

        def run(*command):
            done = subprocess.run(
                list(map(str, command)), cwd=work, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        labinstruct = site / "bin" / "labinstruct"
        assert run(sys.executable, "-c", "import labinstruct as it; print(it)").count(str(site))
        table = run(
            *(labinstruct, "train", "wan2.2-i2v-a14b-4step", "--out", "runs/lab", "--processes", 2),
            *(*tiny, *judge, "--reward.terms", "passed_share=1,motion=1"),
        )
        run(labinstruct, "export", "runs/lab", "--out", "adapter")
        papers_judge = ["--judge.model", "gpt-5.6-sol", "--judge.base-url", server.url]
        run(labinstruct, "eval", "--videos", "runs/lab", "--out", "results", *papers_judge)

    trained = Run(work / "runs" / "lab")
    assert not [line for line in command_lines() if "llama-server" in line and "--port" in line]
    assert "The test set, in the final evaluation" in table
    assert not list(trained.path.rglob("*.failed"))
    verdicts = [*trained.path.glob("eval/*/*/verdicts/*.json"), *trained.path.rglob("0??.json")]
    assert len(verdicts) == 4 + 6 + 12
    assert all(json.loads(file.read_bytes())["judge"]["papers_prompt"] for file in verdicts)
    assert trained.evaluations[0]["dev/judged"] == 1
    assert trained.steps[0]["train/updates"] == 4
    for expert in ("", "transformer_2"):
        assert all(weight.any() for weight in trained.adapter(expert=expert).values())
        assert (work / "adapter" / "frozen_lora" / expert / "names.json").exists()
    scores = json.loads((work / "results" / "round-0001" / "scores.json").read_bytes())
    assert (len(server.requests), scores["coverage"]["judged"]) == (6, 3)
    assert scores["protocol"]["differences"] == ["tasks", "size", "length"]

    groups = json.loads(next(trained.path.rglob("rewards.json")).read_bytes())["groups"]
    by_verdicts = [
        {(v["terms"]["overall"], v["terms"]["passed_share"]) for v in g["videos"]} for g in groups
    ]
    with capsys.disabled():
        told_apart = sum(len(rewards) > 1 for rewards in by_verdicts)
        print(f"\n{table}\nThe verdicts told apart {told_apart} of {len(groups)} groups.")
