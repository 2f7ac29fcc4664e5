from pathlib import Path
from typing import Any

from labinstruct.benchmark.folder import load_tasks, require_inputs
from labinstruct.cli.flags import flags_for, generation_settings, judge_settings, open_judge
from labinstruct.cli.printing import list_unjudged, print_scores
from labinstruct.eval.evaluation import Evaluation, settings_caveats
from labinstruct.eval.judging import refuse_other_judges, try_out
from labinstruct.eval.report import write_report
from labinstruct.extras import require_extra
from labinstruct.models.catalogue import Model
from labinstruct.models.generation import Generation
from labinstruct.progress import console
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.settings import JudgeSettings

GenerationFlags: Any = flags_for(Generation)
JudgeFlags: Any = flags_for(JudgeSettings, "judge.", required="model")


def run(
    *,
    model: str,
    data: Path,
    out: Path,
    lora: Path | None = None,
    level: str | None = None,
    seed: int = 0,
    json: bool = False,
    judge: JudgeFlags,
    video: GenerationFlags,
) -> int:
    """Generate, judge, score and report. Run again, it does only what is missing.

    Args:
        model: A diffusers pipeline: a folder or a Hub id.
        data: A data folder, with first frames.
        out: The folder for videos/, verdicts/, scores.json and report.html.
        lora: A checkpoint's or an export's folder.
        level: L1 or L2 alone.
        seed: With the task's id, it decides the noise.
        json: Print one JSON document, as `score` does.
    """
    require_extra("train", "Generating videos")
    tasks = load_tasks(data, level)
    require_inputs(tasks)
    found = Model.find(model)
    settings = found.complete(generation_settings(video))
    judging = judge_settings(judge)
    evaluation = Evaluation(out, tasks, settings_caveats(settings, found.defaults))

    from labinstruct.models.stock import StockGenerator

    generator = StockGenerator.open(found, settings, lora)
    with Evaluator(open_judge(judging), judging.concurrency) as evaluator:
        refuse_other_judges(evaluator.judge.identity, tasks, evaluation.verdicts)
        if not evaluation.scoreboard().judged:
            try_out(evaluator, found.shot_per_level(tasks, settings))
        evaluation.run(generator, evaluator, seed)

    board = evaluation.scoreboard()
    evaluation.save(board)
    title = f"{model} with {lora}" if lora else model
    write_report(
        out / "report.html", title, {"With the adapter" if lora else "Base model": evaluation}
    )
    print_scores([board], title, as_json=json)
    console.print(f"Report: {out / 'report.html'}")
    return list_unjudged(board.unjudged)
