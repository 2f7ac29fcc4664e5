"""Whether a result follows the paper's protocol, and if not, where it differs."""

import math
from collections.abc import Sequence
from contextlib import suppress

from labinstruct.caveats import Caveat, CaveatKind
from labinstruct.data.coverage import is_whole_benchmark
from labinstruct.data.task import Level, Task
from labinstruct.eval.samples import Sample
from labinstruct.models.settings import PAPER_AREA
from labinstruct.reward.judges import Identity
from labinstruct.video.decoding import VideoError, opened, video_stream

VLM = "gpt-5.6-sol"
HUMAN = "human"
# The paper's models come this near to 4 and 12 seconds, and to 480p.
SECONDS = {Level.L1: (3.75, 5.25), Level.L2: (11.5, 12.5)}
SHORT_SIDES = range(448, 497)
AREA_SLACK = 0.15


def is_papers_judge(judge: Identity, paper_judge: str) -> bool:
    """Whether `judge` is the model `paper_judge`, asked as in the paper."""
    same_model = judge.model.casefold().split("/")[-1] == paper_judge
    same_request = judge.votes == 1 and judge.options.keys() <= {"max_completion_tokens"}
    return same_model and same_request and _has_papers_prompt(judge)


def protocol_differences(
    tasks: Sequence[Task],
    samples: Sequence[Sample],
    judges: Sequence[Identity],
    caveats: Sequence[Caveat],
) -> list[str]:
    """The model and its sampling are what a benchmark compares, so they are no difference."""
    kinds = {caveat.kind for caveat in caveats}
    seen = [each for sample in samples if (each := _seen(sample))]
    differs = {
        "judge": not any(all(is_papers_judge(j, name) for j in judges) for name in (VLM, HUMAN)),
        "prompt": not all(map(_has_papers_prompt, judges)),
        "tasks": not is_whole_benchmark(tasks),
        "unjudged": any(sample.failure is not None for sample in samples),
        "size": any(size and not _is_480p(size) for _, _, size in seen),
        "length": any(not SECONDS[lv][0] <= length <= SECONDS[lv][1] for lv, length, _ in seen),
        "instructions": CaveatKind.OTHER_INSTRUCTIONS in kinds,
        "best_of": CaveatKind.BEST_OF in kinds,
    }
    return [name for name, is_different in differs.items() if is_different]


def _seen(sample: Sample) -> tuple[Level, float, tuple[int, int] | None] | None:
    """Return the level, the seconds and the size of the video that the judge saw."""
    if not ((stored := sample.stored) and stored.judge_frames and stored.judge_fps):
        return None
    size = stored.judge_size
    if sample.video and not size:  # the official tools do not record it
        with suppress(VideoError), opened(sample.video.path) as container:
            size = video_stream(container).width, video_stream(container).height
    return sample.task.level, stored.judge_frames / stored.judge_fps, size


def _has_papers_prompt(judge: Identity) -> bool:
    return judge.papers_prompt or judge.model == HUMAN


def _is_480p(size: tuple[int, int]) -> bool:
    """Some models keep the short side of 832 x 480, and others its area."""
    return min(size) in SHORT_SIDES or math.isclose(math.prod(size), PAPER_AREA, rel_tol=AREA_SLACK)
