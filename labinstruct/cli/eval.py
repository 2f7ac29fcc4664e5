from dataclasses import replace
from pathlib import Path
from typing import Any

from labinstruct.cli.eval_videos import judge_existing, print_results
from labinstruct.cli.flags import (
    GenerationFlags,
    HardwareFlags,
    HostingFlags,
    LevelFlag,
    LoadingFlags,
    PlannerFlags,
    flags_for,
    given,
    hardware_of,
)
from labinstruct.cli.job import Job
from labinstruct.cli.printing import OutputFlags, list_unjudged, print_either
from labinstruct.distributed.launch import has_several_nodes
from labinstruct.distributed.world import is_main_process
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.run import EvalOptions, tasks_to_generate
from labinstruct.evaluating import begin
from labinstruct.liveness import HANG_TIMEOUT
from labinstruct.models.choosing import is_hosted
from labinstruct.reward.judges.settings import JudgeSettings

JudgeFlags: Any = flags_for(JudgeSettings, "judge.", required="model")
SecondJudgeFlags: Any = flags_for(JudgeSettings, "second-judge.")


def run(
    *,
    model: str | None = None,
    videos: str | None = None,
    data: Path | None = None,
    out: Path | None = None,
    lora: Path | None = None,
    instructions: Path | None = None,
    level: LevelFlag = None,
    limit: int | None = None,
    seed: int = 0,
    samples: int = 1,
    best_of: bool = False,
    stepwise: bool = False,
    candidates: int = 1,
    only_prepared: bool = False,
    allow_leaks: bool = False,
    dry_run: bool = False,
    processes: int | None = None,
    hang_timeout: float = HANG_TIMEOUT,
    output: OutputFlags,
    judge: JudgeFlags,
    second_judge: SecondJudgeFlags,
    planner: PlannerFlags,
    video: GenerationFlags,
    loading: LoadingFlags,
    hosted: HostingFlags,
    hardware: HardwareFlags,
) -> int | Job:
    """Generate videos, judge them, score them and write a report. A rerun does what is missing.

    Args:
        model: A folder, a Hub id, or a short name such as wan2.2 or seedance2.0.
        videos: Existing videos to judge, in place of --model. It is a folder of <task>/video.mp4,
            <task>.mp4 or <task>_00001_.mp4, a folder of several such folders, or an evaluation.
            RUN means the test videos of a run's base model and of its chosen round, and RUN:2
            those of one round.
        data: The data folder. It is required, except for a dry run or a run's videos.
        out: The folder for videos/, verdicts/, scores.json and report.html. It is required, except
            for a dry run.
        lora: The adapter to add to the model: a checkpoint, an export or a .safetensors file.
        instructions: A file with another instruction for each task: a CSV file with the columns
            task_id and instruction, or a JSON object from task id to instruction.
        level: Evaluate only the tasks of this level.
        limit: Evaluate only this many tasks. They are those that a recipe's eval.limit chooses.
        seed: The seed of the noise, which also depends on each task's id.
        samples: The number of videos for each task.
        best_of: Also report the score of each task's best video, which the judge chooses. It needs
            --second-judge.model, which scores the chosen videos.
        stepwise: Make each video as a chain of segments of Level 1's length. A planner divides the
            instruction among them. By default, that is the judge's model.
        candidates: With --stepwise, the judge picks each segment from this many.
        only_prepared: Leave out the tasks that have no first frame yet.
        allow_leaks: Score an adapter even on tasks that it was trained on, or that chose its round.
            The result then says so.
        dry_run: Estimate the judge's bill, and rehearse the GPUs' memory and hours. This loads no
            weights.
        processes: The number of processes to start. The default is one for each visible GPU that
            no judge takes, or 1 without a GPU.
        hang_timeout: A job of several processes ends if one of them makes no progress for this
            many seconds.
    """
    overrides: dict[str, Any] = {"hang_timeout": hang_timeout, **given(video), **given(loading)}
    overrides |= given(judge, "judge.") | given(hosted, "hosted.")
    overrides |= given(second_judge, "second_judge.") | given(planner, "planner.")
    overrides |= {"best_of": best_of, "instructions": instructions, "limit": limit}
    overrides |= {"allow_leaks": allow_leaks, "stepwise": stepwise, "candidates": candidates}
    judge_name = overrides.pop("judge.model")
    options, gpus = EvalOptions.of(judge_name, overrides), hardware_of(hardware, dry_run)
    if videos and not model:
        own: dict[str, Any] = {"lora": lora, "instructions": instructions, "seed": seed}
        own |= {"samples": samples - 1, "processes": processes, "allow_leaks": allow_leaks, **gpus}
        own |= given(video) | given(loading) | given(hosted, "hosted.") | {"stepwise": stepwise}
        if unused := [name for name, value in own.items() if value]:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in unused)
            raise InputError(f"--videos generates nothing, so {flags} would have no effect.")
        return judge_existing(videos, data, out, level, only_prepared, dry_run, options, output)
    if videos or not model:
        raise InputError("Give either --model, to generate videos, or --videos, for existing ones.")
    job = Job(processes, options.loading, out, options.judges, is_hosted=is_hosted(model))

    if dry_run:
        from labinstruct.estimate.dry_run import dry_run_evaluation  # slow to import

        plan = dry_run_evaluation(
            model=model,
            data=data,
            out=out,
            lora=lora,
            level=level,
            samples=samples,
            seed=seed,
            only_prepared=only_prepared,
            options=options,
            hardware=job.hardware(gpus),
        )
        print_either(output.is_json, plan.document, plan.text)
        return list_unjudged(plan.unjudged)
    if data is None or out is None:
        raise InputError("--data and --out are both needed, except with --dry-run.")

    tasks = tasks_to_generate(data, level, only_prepared, instructions, limit)
    evaluation = Evaluation(out, tasks, samples=samples, shows_best_of=best_of)
    # Each node of a job makes these checks, and only one of them could hold the lock.
    locks = not (job.needs_launching and has_several_nodes())
    with begin(model, lora, data, evaluation, seed, options, locks=locks) as begun:
        if (job := replace(job, videos=begun.first.missing_videos)).needs_launching:
            return job
        result = begun.finish()
    return print_results([result], out, options, output) if is_main_process() else 0
