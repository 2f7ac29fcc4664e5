"""Each objective learns in the simulated lab, on tasks that it never trained on.

Pretraining takes minutes, so the base model is stored. It is the folder `base` that
`labinstruct demo --seed 0` writes. Store it again when the lab's drawing or networks change.
"""

import tarfile
from pathlib import Path

import pytest

from labinstruct.data.task import Level
from labinstruct.sim.data import SPLITS, write_data
from labinstruct.sim.labs import EASY

pytestmark = pytest.mark.thorough

BASE = Path(__file__).parents[1] / "fixtures" / "easy_lab" / "base.tar.xz"
# Together these are the demo's 101 test tasks of Level 1, whose benches the base model never saw.
TASKS = {"test": 40, "dev": 2, "train": 59}
SHORT = "--rollout.steps 4 --eval.steps 4 --rollout.window-size 1 --rollout.keep-groups 0"
RECIPES = {
    "grpo": "--train.steps-per-round 8 --train.learning-rate 6e-3",
    "nft": "--train.steps-per-round 4 --train.updates-per-step 8 --nft.beta 0.3",
    "art": "--train.steps-per-round 4 --train.updates-per-step 8",
    "sft": "--train.steps-per-round 20",
}
CLEAR_GAIN = 25


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with pytest.MonkeyPatch.context() as patch:
        for split, count in TASKS.items():
            patch.setitem(SPLITS, split, {Level.L1: count})
        write_data(folder / "data", seed=0)
    with tarfile.open(BASE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def gain(cli, lab, run):
    """Train for one round, and return the points of Overall that the test tasks gained."""

    def of(objective, *flags):
        command = ["train", EASY.recipe, "--out", run.path, "--model.path", lab / "base"]
        command += [word for split in TASKS for word in (f"--data.{split}", lab / "data" / split)]
        command += ["--train.objective", objective, "--train.rounds", 1, "--wandb.mode", "disabled"]
        result = cli(*command, *SHORT.split(), *RECIPES[objective].split(), *flags)
        assert result.status == 0, result.err
        before, after = run.evaluations
        assert before["test/judged"] == after["test/judged"] == TASKS["test"]
        return after["test/pooled/overall"] - before["test/pooled/overall"]

    return of


@pytest.mark.parametrize("objective", RECIPES)
def test_one_short_round_gains_clearly(gain, objective):
    assert gain(objective) > CLEAR_GAIN


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["grpo", "nft", "art"])
def test_shuffled_rewards_do_not(gain, objective):
    assert gain(objective, "--reward.shuffle", "true") < CLEAR_GAIN
