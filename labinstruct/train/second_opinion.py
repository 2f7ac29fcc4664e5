"""Another judge's scores of each round's dev videos. It gives no reward and chooses nothing."""

from dataclasses import dataclass, replace
from pathlib import Path

from labinstruct.benchmark.groups import source_of
from labinstruct.eval.evaluation import SCORES, Evaluation, saved_scores
from labinstruct.eval.judging import judge_videos, refuse_other_judges, try_judge
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.files import write_text
from labinstruct.models.settings import params_per_level
from labinstruct.reward.evaluator import Evaluator
from labinstruct.runs.metrics_file import Row
from labinstruct.train.alarm import Opinions, alarm
from labinstruct.train.plan import Plan

SECOND = "second_judge"
SECOND_DEV = f"dev/{SECOND}"


def second_evaluation(plan: Plan, round_: int) -> Evaluation:
    dev = plan.evaluation(round_, "dev")
    return replace(dev, folder=dev.folder / SECOND)


@dataclass(frozen=True)
class SecondOpinion:
    """Kept by the main process alone."""

    plan: Plan
    evaluator: Evaluator

    def check(self) -> None:
        first = second_evaluation(self.plan, 0)
        refuse_other_judges(self.evaluator.identity, first.tasks, first.verdicts)
        if not (first.folder / SCORES).exists():
            try_judge(self.evaluator, params_per_level(first.tasks, self.plan.evaluation_params))

    def judge(self, round_: int) -> Scoreboard:
        dev, second = self.plan.evaluation(round_, "dev"), second_evaluation(self.plan, round_)
        for number, (videos, _) in dev.by_sample.items():
            judge_videos(self.evaluator, dev.tasks, videos, second.by_sample[number][1])
        return second.scoreboard()

    def compare(self, round_: int) -> Row:
        """Once both judges' scores of this round and the earlier ones are saved."""
        run, tasks = self.plan.folder, self.plan.held_out["dev"]
        folders = (run.evaluation(number, "dev") for number in range(round_ + 1))
        rounds = [Opinions(_overalls(dev), _overalls(dev / SECOND)) for dev in folders]
        sources = {task.id: source_of(task) for task in tasks}
        if said := alarm(rounds, sources, self.plan.recipe.alarm.margin):
            write_text(run.alarm_file(round_), said + "\n")
        else:
            run.alarm_file(round_).unlink(missing_ok=True)
        row = {"gap": rounds[-1].gap, "alarm": int(bool(said))}
        return {f"{SECOND_DEV}/{key}": value for key, value in row.items() if value is not None}


def _overalls(evaluation: Path) -> dict[str, float]:
    return {task: figures["overall"] for task, figures in saved_scores(evaluation).tasks.items()}
