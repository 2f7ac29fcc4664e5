import logging
import re
from contextlib import suppress
from pathlib import Path

from labinstruct.errors import InputError, require_within
from labinstruct.eval.entries import Reader
from labinstruct.files import sole_use
from labinstruct.rating.candidates import find_candidates
from labinstruct.rating.selection import MAX_VIDEOS, open_study
from labinstruct.rating.server import RatingServer
from labinstruct.rating.session import RatingSession

logger = logging.getLogger(__name__)


def run(
    results: tuple[str, ...] = (),
    /,
    *,
    out: Path,
    rater: str,
    sample: int | None = None,
    data: Path | None = None,
    level: str | None = None,
    port: int = 0,
) -> int:
    """Serve a page on which a person answers the checklists, without knowing the models.

    Args:
        results: Evaluations, runs' rounds, RUN/rollouts, or folders of videos. A study that has
            begun needs none.
        out: The study's folder, which all its raters share.
        rater: A name for this person's answers.
        sample: Rate this many videos of each model, drawn at random. By default all.
        data: The data folder, for folders of videos.
        level: L1 or L2 alone.
        port: On 127.0.0.1. By default a free one.
    """
    rater = "-".join(rater.casefold().split())
    if not re.fullmatch(r"\w[\w-]{0,39}", rater):
        raise InputError("--rater names a folder. Use up to 40 letters, digits and hyphens.")
    require_within("--port", port, 0, 65535)
    if sample is not None:
        require_within("--sample", sample, 1, MAX_VIDEOS)
        if not results:
            raise InputError("--sample draws from results. Name them.")
    session = RatingSession(
        open_study(out, find_candidates(results, Reader(data, level)), sample), rater
    )

    busy = f"{rater} is already rating in {out}. Stop that page, or choose another --rater."
    with sole_use(out / f".{rater}.lock", busy), RatingServer(session, port) as server:
        _print_progress(session)
        logger.info("Open this address. Each answer is saved at once, and Ctrl-C stops.")
        print(server.url, flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()
    _print_progress(session)
    return 0


def _print_progress(session: RatingSession) -> None:
    done = session.progress()["done"]
    logger.info(f"{sum(done)} of {len(done)} videos are finished.")
