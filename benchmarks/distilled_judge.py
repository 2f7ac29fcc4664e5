"""Distil the simulated judge into a tiny model, and train the video model against that student.

python -m benchmarks.distilled_judge DEMO OUT

DEMO is a finished `labinstruct demo`. The same command continues an interrupted run.
"""

import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.demo_runs import train_on
from benchmarks.tiny_student import save_student
from labinstruct import LocalJudge, load_tasks
from labinstruct.analysis.statistics import cohens_kappa
from labinstruct.cli import main
from labinstruct.files import staged
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.settings import CACHE
from labinstruct.reward.verdicts import Verdict
from labinstruct.runs.folder import RunFolder, kept_rollouts
from labinstruct.sim.questions import QUESTIONS

AUDITED_TASKS = 80
ROUNDS = 1
DISTILL = [
    *("--tune=all", "--epochs=8", "--learning-rate=2e-3", "--balance=0.25"),
    *("--batch-size=16", "--micro-batch-size=16"),
]


def command(*words: object) -> None:
    if status := main([str(word) for word in words]):
        sys.exit(status)


def write_reference_clips(demo: Path, folder: Path) -> None:
    """Copy the training tasks, with a rollout that passed every item as each one's clip."""
    shutil.copytree(demo / "data/train", folder, ignore=shutil.ignore_patterns("video_clips"))
    (folder / "video_clips").mkdir()
    for task, video in kept_rollouts(RunFolder(demo), folder):
        results = json.loads(video.with_suffix(".json").read_bytes())["qa_results"]
        if all(result["verdict"] == Verdict.YES for result in results):
            shutil.copyfile(video, folder / "video_clips" / f"{task.id}.mp4")


def distill(demo: Path, out: Path) -> None:
    student, clips, audit, judge = (out / name for name in ("student", "clips", "audit", "judge"))
    if not student.exists():
        with staged(student) as stage:
            save_student(stage, load_tasks(demo / "data/train"))
    if not clips.exists():
        with staged(clips) as stage:
            write_reference_clips(demo, stage)
    command("audit", "--data", clips, "--out", audit, "--model=sim", "--limit", AUDITED_TASKS)
    command("distill", demo, "--out", judge, "--model", student, "--audits", audit, *DISTILL)


def print_kappa_by_question(demo: Path, judge: Path) -> None:
    """Within one kind of question, a student gains nothing from knowing the usual answer."""
    tasks = {task.id: task for task in load_tasks(demo / "data/train")}
    rows = map(json.loads, (judge / "dataset.jsonl").read_text().splitlines())
    pairs = defaultdict(list)
    with Evaluator(LocalJudge(str(judge)), 1, cache=judge / CACHE) as evaluator:
        for row in (row for row in rows if row["split"] == "unseen"):
            answers = evaluator.submit(tasks[row["task_id"]], demo / row["video"]).result()
            for expected, answer in zip(row["verdicts"], answers, strict=True):
                kind = next(q for q in QUESTIONS if q.beakers_in(answer.item.question) is not None)
                pairs[kind.wording].append((expected, answer.verdict.value))
    print("items, the teacher's no, the student's no, kappa")
    for wording, both in pairs.items():
        teacher, student = (len(side) - side.count("yes") for side in zip(*both, strict=True))
        kappa = "n/a" if (value := cohens_kappa(both)) is None else f"{value:.2f}"
        print(f"{len(both):5} {teacher:4} {student:4} {kappa:>6}  {wording}", flush=True)


def train_against_student(demo: Path, out: Path) -> None:
    """This is the demo's recipe with another reward. The exact judge scores the test tasks."""
    judge, audit = out / "judge", out / "student-audit"
    command("audit", "--data", demo / "data/dev", "--out", audit, "--model", judge, "--limit=32")
    judges = {"judge.model": str(judge), "test_judge.model": "sim", "train.audit": str(audit)}
    train_on(demo, out / "run", judges | {"train.rounds": ROUNDS, "stop.failed_audit": False})


def compare_with_exact_judge(demo: Path, out: Path) -> None:
    run, test = RunFolder(out / "run"), ["--data", demo / "data/test"]
    for round_ in (0, ROUNDS):
        exact, student = run.evaluation(round_, "test"), out / f"student-on-round-{round_}"
        videos = ["--videos", exact / "videos"]
        command("judge", *test, *videos, "--out", student, "--model", out / "judge")
        command("agree", student, exact, *test)
    command("compare", f"{run.path}:0", f"{run.path}:{ROUNDS}")
    command("compare", f"{demo}:{ROUNDS}", f"{run.path}:{ROUNDS}")


if __name__ == "__main__":
    demo, out = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
    torch.set_num_threads(1)
    distill(demo, out)
    print_kappa_by_question(demo, out / "judge")
    train_against_student(demo, out)
    compare_with_exact_judge(demo, out)
