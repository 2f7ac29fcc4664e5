"""What counts as the paper's judge, prompt, size and length."""

import math
from contextlib import suppress

from labinstruct.data.task import Level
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
    return same_model and same_request and has_papers_prompt(judge)


def has_papers_size(sample: Sample) -> bool:
    """Some models keep the short side of 832 x 480, and others its area. An unknown size passes."""
    if not (size := _size_seen(sample)):
        return True
    return min(size) in SHORT_SIDES or math.isclose(math.prod(size), PAPER_AREA, rel_tol=AREA_SLACK)


def has_papers_length(sample: Sample) -> bool:
    if not ((stored := sample.stored) and stored.judge_frames and stored.judge_fps):
        return True
    shortest, longest = SECONDS[sample.task.level]
    return shortest <= stored.judge_frames / stored.judge_fps <= longest


def has_papers_prompt(judge: Identity) -> bool:
    return judge.papers_prompt or judge.model == HUMAN


def _size_seen(sample: Sample) -> tuple[int, int] | None:
    if not ((stored := sample.stored) and stored.judge_frames):
        return None
    if sample.video and not stored.judge_size:  # the official tools do not record it
        with suppress(VideoError), opened(sample.video.path) as container:
            return video_stream(container).width, video_stream(container).height
    return stored.judge_size
