"""The rows of metrics.jsonl: one per training step, and one per evaluation."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from labinstruct.eval.samples import Metrics, percent
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.eval.summary import VIEWS, mean_metrics
from labinstruct.runs.metrics_file import Row
from labinstruct.train.rollout import GroupResult


def rollout_metrics(results: Sequence[GroupResult]) -> Row:
    row: Row = {
        "train/reward": fmean(reward for result in results for reward in result.rewards),
        "train/no_signal_share": fmean(not result.has_signal for result in results),
        "train/judge_failures": sum(len(result.failures) for result in results),
    }
    if groups := [result.signs for result in results if result.signs]:
        row |= _under("train", {sign: fmean(group[sign] for group in groups) for sign in groups[0]})
    for view in VIEWS:
        scores = [percent(s) for r in results if view in ("pooled", r.level) for s in r.scores]
        row |= _under(f"train/{view}", mean_metrics(scores))
    return row


def evaluation_metrics(boards: Mapping[str, Scoreboard]) -> Row:
    row: Row = {}
    for split, board in boards.items():
        for view, summary in board.views.items():
            row |= _under(f"{split}/{view}", summary.metrics)
            if interval := summary.number().interval:
                low, high = interval
                row |= _under(f"{split}/{view}", {"overall_low": low, "overall_high": high})
        row |= {
            f"{split}/judged": len(board.judged),
            f"{split}/judge_failures": len(board.unjudged),
        }
    return row


def _under(prefix: str, figures: Metrics | None) -> Row:
    return {f"{prefix}/{name}": value for name, value in (figures or {}).items()}
