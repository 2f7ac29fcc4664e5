import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from labinstruct.benchmark.contamination import caveats_of
from labinstruct.benchmark.folder import of_level
from labinstruct.benchmark.task import Task
from labinstruct.caveats import (
    texts,
)
from labinstruct.cli.flags import (
    flags_for,
    given,
    judge_settings,
    tasks_to_film,
)
from labinstruct.cli.model_flags import (
    GenerationFlags,
    HardwareFlags,
    HostingFlags,
    LoadingFlags,
    generator_of,
    hardware_of,
    video_settings,
)
from labinstruct.cli.printing import OutputFlags, list_unjudged, print_either, print_usage
from labinstruct.distributed.world import join_world
from labinstruct.errors import InputError
from labinstruct.eval.entries import Entry
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.forecast import Forecast
from labinstruct.eval.judging import refuse_other_judges, try_judge
from labinstruct.eval.report.html_report import write_report
from labinstruct.eval.report.score_tables import scores_document
from labinstruct.liveness import HANG_TIMEOUT
from labinstruct.models.base import Generator
from labinstruct.models.settings import GenerationSettings, params_per_level
from labinstruct.progress import printable
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.train.planning.assumptions import Assumptions
from labinstruct.train.planning.dry_run import rehearsed_evaluation
from labinstruct.train.planning.hardware import Hardware

logger = logging.getLogger(__name__)

JudgeFlags: Any = flags_for(JudgeSettings, "judge.", required="model")


def run(
    *,
    model: str,
    data: Path | None = None,
    out: Path | None = None,
    lora: Path | None = None,
    level: str | None = None,
    seed: int = 0,
    samples: int = 1,
    only_prepared: bool = False,
    dry_run: bool = False,
    hang_timeout: float = HANG_TIMEOUT,
    output: OutputFlags,
    judge: JudgeFlags,
    video: GenerationFlags,
    loading: LoadingFlags,
    hosted: HostingFlags,
    hardware: HardwareFlags,
) -> int:
    """Generate, judge, score and report. Run again, it does only what is missing.

    Args:
        model: A folder, a Hub id, or a short name such as wan2.2 or seedance2.0.
        data: A data folder, with first frames. Only a dry run does without.
        out: The folder for videos/, verdicts/, scores.json and report.html. Only a dry run does
            without.
        lora: A checkpoint's or an export's folder.
        level: L1 or L2 alone.
        seed: With the task's id, it decides the noise.
        samples: Videos per task.
        only_prepared: Leave out the tasks that have no first frame yet.
        dry_run: Estimate the judge's bill, and rehearse the GPUs' memory and hours. Loads no
            weights.
        hang_timeout: A job of several processes ends if one of them makes no progress for this
            many seconds.
    """
    judging, gpus = judge_settings(judge), hardware_of(hardware, dry_run)
    settings = video_settings(video)

    def prepare(
        tasks: list[Task], settings: GenerationSettings, out: Path
    ) -> tuple[Generator, Evaluation]:
        evaluation = Evaluation(out, tasks, samples=samples)
        generator = generator_of(model, lora, settings, loading, hosted, evaluation.videos)
        for _, verdicts in evaluation.by_sample.values():
            refuse_other_judges(judging.identity(), tasks, verdicts)
        return generator, replace(evaluation, caveats=caveats_of(lora) + generator.caveats(tasks))

    if dry_run:
        with TemporaryDirectory() as scratch:
            assumptions = Assumptions(Path(scratch))
            if assumed := assumptions.benchmark(data, "--data"):
                tasks = of_level(assumed, level, "the benchmark")
            else:
                tasks = tasks_to_film(data or Path(), level, only_prepared)
            settings = assumptions.negative_prompt(
                settings, model, given(loading).get("revision"), given(loading).get("family")
            )
            generator, evaluation = prepare(tasks, settings, out or Path(scratch))
            return _dry_run(generator, evaluation, lora, judging, gpus, assumptions, output.is_json)
    if data is None or out is None:
        raise InputError("--data and --out are both needed. Only --dry-run does without them.")

    tasks = tasks_to_film(data, level, only_prepared)
    generator, evaluation = prepare(tasks, settings, out)
    world = join_world(hang_timeout)  # first, so that a local judge finds this process's GPU
    for warning in generator.warnings(tasks) if world.is_main else ():
        logger.warning(printable(warning))
    with judging.evaluator(judging.open(), out, world.size) as evaluator:
        if world.is_main and not evaluation.scoreboard().judged:
            try_judge(evaluator, params_per_level(tasks, generator.params))
        evaluation.share(world, generator).run(generator, evaluator, seed)
    world.close()
    if not world.is_main:
        return 0

    board = evaluation.scoreboard()
    evaluation.save(board)
    title = f"{model} with {lora}" if lora else model
    entry = Entry("With the adapter" if lora else "Base model", board, evaluation.videos)
    write_report(out / "report.html", title, [entry])
    output.show(scores_document(board, title))
    print_usage(judging, out)
    logger.info(f"Report: {out / 'report.html'}")
    return list_unjudged(board.unjudged)


def _dry_run(
    generator: Generator,
    evaluation: Evaluation,
    lora: Path | None,
    judging: JudgeSettings,
    gpus: Hardware,
    assumptions: Assumptions,
    as_json: bool,
) -> int:
    forecast = Forecast(judging, judging.identity(), evaluation.folder)
    forecast.add_evaluation(evaluation, generator.params)
    rehearsed = rehearsed_evaluation(generator, lora, evaluation, judging, gpus)
    notes = [*assumptions.notes, *texts(evaluation.caveats), *generator.warnings(evaluation.tasks)]
    print_either(as_json, *rehearsed.beside(forecast, notes))
    return list_unjudged(forecast.unreadable)
