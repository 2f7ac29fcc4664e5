import logging
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from labinstruct.cli.flags import flags_for, given, judge_settings
from labinstruct.cli.printing import print_usage
from labinstruct.data.task import Level
from labinstruct.errors import InputError, require_within
from labinstruct.files import locked
from labinstruct.listening import open_port
from labinstruct.models.registry import Model
from labinstruct.other_trainers.http_formats import Formats
from labinstruct.other_trainers.known_tasks import KnownTasks
from labinstruct.other_trainers.recipes import reward_recipe, rewarder_of, stated_videos
from labinstruct.other_trainers.rewarder import DEFAULT_OUT, Rewarder
from labinstruct.other_trainers.server import TOKEN, serve, token_for
from labinstruct.reward.judges.served import serving
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.terms import RewardFunction, RewardSettings
from labinstruct.train.config import Recipe
from labinstruct.video.clip import MAX_FPS

logger = logging.getLogger(__name__)

JudgeFlags: Any = flags_for(JudgeSettings, "judge.")
PAPERS_SECONDS = {Level.L1: 4.0, Level.L2: 12.0}


def run(
    *,
    data: Path | None = None,
    recipe: Path | None = None,
    fps: float | None = None,
    host: str = "127.0.0.1",
    port: int = 8100,
    out: Path = DEFAULT_OUT,
    allow_leaks: bool = False,
    judge: JudgeFlags,
) -> int:
    """Give the reward to UniRL or Flow-Factory over HTTP, until Ctrl-C. It prints its URL.

    Args:
        data: Data folder of the training tasks. The default is the recipe's.
        recipe: A recipe's file or name, which gives the judge, the reward's terms, and the videos'
            frame rate and length. Without one, the reward is the paper's Overall.
        fps: Frame rate of videos that arrive as bare frames. The default is the recipe's.
        host: The address to listen on. Any but loopback needs a token in LABINSTRUCT_TOKEN.
        port: The port to listen on. With 0, a free one is chosen.
        out: Folder for the judge's answers and usage, which a restarted server reads.
        allow_leaks: Serve even the benchmark's test tasks, or the recipe's.
    """
    token = token_for(host)
    require_within("--fps", 1 if fps is None else fps, 1, MAX_FPS)
    seconds: dict[Level, float] = {}
    if recipe:
        changes = given(judge, "judge.") | ({"data.train": str(data)} if data else {})
        loaded = reward_recipe(recipe, changes)
        rewarder = rewarder_of(loaded, out, allow_leaks, needs_data=True)
        fps, seconds = _rate_and_lengths(loaded, fps)
    elif data and judge.model:
        tasks = KnownTasks.of(data, allow_leaks)
        settings = judge_settings(judge).for_tasks(data, tasks.all)
        rewarder = Rewarder(settings, RewardFunction(RewardSettings()), tasks, out)
    else:
        raise InputError("Give --recipe, or both --data and --judge.model.")

    settings = rewarder.settings
    sole_spender = locked(out) if settings.is_capped else nullcontext()
    with open_port(host, port) as listening, sole_spender, serving([settings], out):
        settings.check()
        with rewarder.evaluator():  # a local judge loads its weights before the first request
            rate = f"are read at {fps:g} fps" if fps else "are refused, since there is no --fps"
            logger.info(f"Serving {len(rewarder.tasks.all):,} tasks. Bare frames {rate}.")
        address = f"[{host}]" if ":" in host else host
        with suppress(KeyboardInterrupt):
            path = f"/${TOKEN}" if token else ""
            print(f"http://{address}:{listening.getsockname()[1]}{path}", flush=True)
            serve(Formats(rewarder, fps, seconds), listening, token)
    print_usage(settings, out)
    return 0


def _rate_and_lengths(recipe: Recipe, fps: float | None) -> tuple[float | None, dict[Level, float]]:
    """What the recipe leaves to its model's family takes diffusers, and the Hub, to find out."""
    videos, keys = stated_videos(recipe), recipe.model
    if not (videos.fps and videos.frames.L1 and videos.frames.L2):
        with suppress(InputError):  # every family's videos are about as long as the paper's
            videos = videos.over(Model.find(keys.path, keys.revision, None, keys.family).defaults)
    if not (rate := videos.fps or fps):
        return None, PAPERS_SECONDS
    stated = {Level(level): count / rate for level, count in videos.frames if count}
    return fps or rate, PAPERS_SECONDS | stated
