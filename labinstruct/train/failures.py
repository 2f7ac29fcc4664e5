"""Stop a run whose videos get no scores, before it learns or reports from the few that do."""

from collections.abc import Sequence

from labinstruct.errors import RunStopped
from labinstruct.reward.terms import RewardSettings


def stop_if_too_many(
    failures: Sequence[str], videos: int, where: str, settings: RewardSettings
) -> None:
    if len(failures) / videos > settings.max_failure_share:
        raise RunStopped(
            f"{len(failures)} of {videos} videos in {where} got no score, which is over "
            f"reward.max_failure_share ({settings.max_failure_share:g}). The first reason: "
            f"{failures[0]}. Fix that, and run the same command again."
        )
