"""Keep dev and test held out, or mark the run for good."""

from collections.abc import Mapping
from pathlib import Path

from labinstruct.benchmark.contamination import reasons_in
from labinstruct.benchmark.leaks import Split, find_leaks
from labinstruct.errors import InputError
from labinstruct.runs.folder import RunFolder
from labinstruct.train.config import Recipe


def guard(
    recipe: Recipe, run: RunFolder, training: Split, held_out: Mapping[str, Split], allowed: bool
) -> tuple[list[str], list[str]]:
    """Why the run is contaminated, if it is, and what to warn of."""
    leaks = find_leaks(training, held_out)
    earlier, record = reasons_in(run.path), run.record()
    began_unchecked = record is not None and not record.guarded
    if leaks.pairs and not (allowed or earlier or began_unchecked):
        raise InputError(
            f"data.train shares material with held-out tasks:\n{leaks}\n"
            f"Take these tasks out of {recipe.data.train}. To train all the same, pass "
            "--allow-leaks: every result of the run is then marked as contaminated."
        )
    inherited = reasons_in(Path(recipe.lora.init)) if recipe.lora.init else []
    return [*dict.fromkeys(earlier + inherited + leaks.pairs)], leaks.warnings
