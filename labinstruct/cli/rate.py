import logging
import re
from contextlib import ExitStack
from pathlib import Path

from labinstruct.cli.flags import LevelFlag
from labinstruct.errors import InputError, require_within
from labinstruct.eval.reader import Reader
from labinstruct.files import locked, sole_use
from labinstruct.local_server import LocalServer
from labinstruct.tools.rating.candidates import find_candidates
from labinstruct.tools.rating.selection import MAX_VIDEOS, plan_study
from labinstruct.tools.rating.server import rating_page
from labinstruct.tools.rating.session import RatingSession, State

logger = logging.getLogger(__name__)


def run(
    results: tuple[str, ...] = (),
    /,
    *,
    out: Path,
    rater: str,
    sample: int | None = None,
    data: Path | None = None,
    level: LevelFlag = None,
    port: int = 0,
) -> int:
    """Serve a web page on which a person answers the checklists, without seeing model names.

    Args:
        results: What to rate: evaluations, rounds of runs, RUN/rollouts, or folders of videos.
            Leave this out to continue an existing study.
        out: The folder of the rating study. All its raters use the same folder.
        rater: The name under which this person's answers are saved.
        sample: Number of videos of each model to rate, drawn at random. The default is all.
        data: The data folder with the tasks. Folders of videos need it.
        level: Use only the tasks of this level: L1 or L2.
        port: The port to listen on, at 127.0.0.1. With 0, it is the last one used, or a free one.
    """
    rater = "-".join(rater.casefold().split())
    if not re.fullmatch(r"\w[\w-]{0,39}", rater):
        raise InputError(
            f"--rater is {rater!r}, which cannot be a folder's name. "
            "Use up to 40 letters, digits and hyphens."
        )
    if sample is not None:
        require_within("--sample", sample, 1, MAX_VIDEOS)
        if not results:
            raise InputError("--sample needs results to draw videos from. Give them as arguments.")
    candidates = find_candidates(results, Reader(data, level))

    busy = f"{rater} is already rating in {out}. Stop that command, or choose another --rater."
    with LocalServer(port, out / f".{rater}.address") as server, ExitStack() as held:
        with locked(out):
            study = plan_study(out, candidates, sample)
            held.enter_context(sole_use(out / f".{rater}.lock", busy))
            session = RatingSession(study, rater)
            _print_progress(session)
            study.save()  # last, so that a refused command leaves the study as it was
        server.serve(rating_page(session))
    _print_progress(session)
    return 0


def _print_progress(session: RatingSession) -> None:
    states = session.states()
    logger.info(f"{states.count(State.RATED)} of {len(states)} videos are fully rated.")
    for video, reason in session.skipped().items():
        logger.warning(f"{video} was skipped, because {reason}.")
