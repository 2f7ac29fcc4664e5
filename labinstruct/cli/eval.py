from pathlib import Path
from typing import Any

from labinstruct.benchmark.contamination import caveats_of
from labinstruct.cli.crew import join_crew
from labinstruct.cli.flags import (
    flags_for,
    judge_identity,
    judge_settings,
    open_judge,
    tasks_to_film,
)
from labinstruct.cli.model_flags import GenerationFlags, HostingFlags, LoadingFlags, generator_of
from labinstruct.cli.printing import OutputFlags, list_unjudged, print_either, print_usage
from labinstruct.eval.entries import Entry
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.forecast import Forecast
from labinstruct.eval.judging import refuse_other_judges, try_out
from labinstruct.eval.report import write_report
from labinstruct.eval.score_tables import scores_document
from labinstruct.models.generation import shot_per_level
from labinstruct.progress import console
from labinstruct.reward.judges.settings import JudgeSettings

JudgeFlags: Any = flags_for(JudgeSettings, "judge.", required="model")


def run(
    *,
    model: str,
    data: Path,
    out: Path,
    lora: Path | None = None,
    level: str | None = None,
    seed: int = 0,
    samples: int = 1,
    only_prepared: bool = False,
    dry_run: bool = False,
    output: OutputFlags,
    judge: JudgeFlags,
    video: GenerationFlags,
    loading: LoadingFlags,
    hosted: HostingFlags,
) -> int:
    """Generate, judge, score and report. Run again, it does only what is missing.

    Args:
        model: A folder, a Hub id, or a short name such as wan2.2 or seedance2.0.
        data: A data folder, with first frames.
        out: The folder for videos/, verdicts/, scores.json and report.html.
        lora: A checkpoint's or an export's folder.
        level: L1 or L2 alone.
        seed: With the task's id, it decides the noise.
        samples: Videos per task.
        only_prepared: Leave out the tasks that have no first frame yet.
        dry_run: Estimate the judge's requests, tokens and cost, and do nothing.
    """
    tasks = tasks_to_film(data, level, only_prepared)
    generator = generator_of(model, lora, video, loading, hosted)
    judging = judge_settings(judge)
    evaluation = Evaluation(out, tasks, caveats_of(lora) + generator.caveats(tasks), samples)
    identity = judge_identity(judging)
    for _, verdicts in evaluation.by_sample.values():
        refuse_other_judges(identity, tasks, verdicts)
    if dry_run:
        forecast = Forecast(judging, identity, out)
        forecast.add_evaluation(evaluation, generator.shot)
        print_either(output.is_json, forecast.to_json(), str(forecast))
        return list_unjudged(forecast.unreadable)

    crew = join_crew()  # first, so that a local judge finds this process's GPU
    with judging.evaluator(open_judge(judging), out, crew.count) as evaluator:
        if crew.is_main and not evaluation.scoreboard().judged:
            try_out(evaluator, shot_per_level(tasks, generator.shot))
        evaluation.share(crew, generator).run(generator, evaluator, seed)
    crew.close()
    if not crew.is_main:
        return 0

    board = evaluation.scoreboard()
    evaluation.save(board)
    title = f"{model} with {lora}" if lora else model
    entry = Entry("With the adapter" if lora else "Base model", board, evaluation.videos)
    write_report(out / "report.html", title, [entry])
    output.show(scores_document(board, title))
    print_usage(judging, out)
    console.print(f"Report: {out / 'report.html'}")
    return list_unjudged(board.unjudged)
