"""A recipe: every setting of a training run."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from labinstruct.benchmark.task import Level
from labinstruct.eval.samples import MAX_SAMPLES
from labinstruct.liveness import HANG_TIMEOUT, MAX_HANG_TIMEOUT
from labinstruct.models.settings import GenerationSettings, LoadingSettings
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.schema import Settings

FORMAT = 1


class ModelSettings(LoadingSettings):
    path: str = Field(min_length=1)
    """A folder, a Hub id, or a short name such as wan2.2."""
    offload: Literal["none", "encoders"] = "none"
    """Keep the encoders and the VAE on the CPU while they are idle."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of the frozen weights; auto is bfloat16 on a GPU. Adapters are float32."""
    gradient_checkpointing: bool = False
    """Saves memory by computing each block twice."""
    shard: bool = False
    """Divide the transformer's frozen weights among the processes, with FSDP2."""


class LoraSettings(Settings):
    rank: int = Field(32, ge=1, le=1024)
    """Of the adapter on attention and feed-forward layers."""
    alpha: float = Field(64, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    init: str | None = None
    """A checkpoint's or an export's folder to start from."""


class DataSettings(Settings):
    train: str = Field(min_length=1)
    """The data folder to learn from."""
    dev: str = Field(min_length=1)
    """The data folder that chooses the round to export."""
    test: str = Field(min_length=1)
    """The held-out data folder. It is reported and chooses nothing."""
    level: Level | None = None
    """Train on L1 or L2 alone. Evaluation still covers both."""
    only_prepared: bool = False
    """Leave out the tasks that have no first frame yet."""


class RewardSettings(Settings):
    dense: float = Field(0, ge=0, le=1)
    """Videos whose Overall is 0 get from -dense to 0, by how much of the checklist they pass."""
    max_failure_share: float = Field(0.25, ge=0, lt=1)
    """The run stops when the judge fails on more than this share of a step or an evaluation."""
    shuffle: bool = False
    """A control: deal each group's rewards to its videos at random. It should gain nothing."""


class RolloutSettings(GenerationSettings):
    tasks_per_step: int = Field(8, ge=1, le=4096)
    """Groups in a step, over all processes."""
    group_size: int = Field(8, le=1024)
    """Videos of one task that are compared with each other."""
    batch_size: int = Field(1, ge=1)
    """Videos in one pass through the model, forward or backward."""
    window_start: int = Field(0, ge=0)
    """The first denoising step that is trained, from 0. In GRPO, it also gets noise."""
    window_size: int = Field(2, ge=1)
    """How many steps are."""
    noise: Literal["sde", "cps"] = "sde"
    """The kind of noise, in GRPO: sde or cps."""
    noise_level: float = Field(0.7, gt=0, le=2)
    """How much of it (eta). For cps, at most 1."""
    revisit: float = Field(0, ge=0, lt=1)
    """The share of a step's groups that goes to tasks whose last group disagreed."""
    keep_groups: int | None = Field(None, ge=0)
    """How many groups of each step stay on disk with their verdicts. By default all."""
    keep_encodings: bool = True
    """Keep each task's encoded text and photo on disk, so that it is encoded once."""

    @field_validator("group_size")
    @classmethod
    def _a_group_needs_a_comparison(cls, size: int) -> int:
        if size < 2:
            raise ValueError(
                f"rollout.group_size is {size}, but a video is rewarded for beating others of "
                "its group. Set it to 2 or more."
            )
        return size

    @model_validator(mode="after")
    def _window_lies_within_the_steps(self) -> Self:
        needed = max(2, self.window.stop)
        if self.steps is not None and self.steps < needed:
            raise ValueError(
                f"rollout.steps is {self.steps}, but rollout.window_start and rollout.window_size "
                f"need at least {needed}. Add steps, or shorten the window."
            )
        return self

    @model_validator(mode="after")
    def _cps_has_noise_to_trade(self) -> Self:
        if self.noise == "cps" and self.noise_level > 1:
            raise ValueError(
                f"rollout.noise_level is {self.noise_level:g}, but cps at 1 already replaces all "
                "the noise. Lower it."
            )
        if self.noise == "cps" and self.window.stop == self.steps:
            raise ValueError(
                "the window includes the last step, where cps adds no noise. Lower "
                "rollout.window_size, or add rollout.steps."
            )
        return self

    @property
    def window(self) -> range:
        return range(self.window_start, self.window_start + self.window_size)


class GrpoSettings(Settings):
    clip: float = Field(1e-4, gt=0)
    """How far the ratio may leave 1. It is a mean over latents, hence far below PPO's 0.2."""
    kl: float = Field(0.01, ge=0)
    """The weight of the KL to the model with its adapter off. 0 skips that pass."""
    ratio_tolerance: float = Field(1e-5, gt=0)
    """The run stops if the ratio is further than this from 1 before a step's first update."""


class NftSettings(Settings):
    beta: float = Field(1, gt=0, le=1)
    """The lower it is, the further the adapter may move from the one that sampled."""
    lag: float = Field(0, ge=0, lt=1)
    """After each step, the adapter that samples keeps this share of its own weights."""
    kl: float = Field(1e-4, ge=0)
    """The weight of the squared distance to the base model's velocity. 0 skips that pass."""


class TrainSettings(Settings):
    objective: Literal["grpo", "nft"] = "grpo"
    """grpo, or nft for DiffusionNFT. Each reads the table of its name."""
    rounds: int = Field(10, ge=1, le=9999)
    """Each ends with a checkpoint and an evaluation."""
    steps_per_round: int = Field(20, ge=1)
    """A step is: roll out, judge, update."""
    updates_per_step: int = Field(2, ge=1)
    """A step's groups are divided among this many optimiser updates."""
    learning_rate: float = Field(1e-4, gt=0)
    """AdamW's, constant."""
    weight_decay: float = Field(1e-4, ge=0)
    """AdamW's."""
    max_grad_norm: float = Field(1, gt=0)
    """Longer gradients are scaled down to this."""
    velocity_tolerance: float | None = Field(None, gt=0)
    """The run stops if a step's first update does not repeat the rollouts' velocities to within
    this share of their size. By default a little above the rounding of model.dtype."""
    hang_timeout: float = Field(HANG_TIMEOUT, ge=1, le=MAX_HANG_TIMEOUT)
    """A job of several processes ends if one of them makes no progress for this many seconds."""
    keep_checkpoints: int | None = Field(None, ge=1)
    """Keep only this many of the last rounds' checkpoints, and the best on dev. By default all."""


class EvalSettings(GenerationSettings):
    limit: int | None = Field(None, ge=1)
    """Score only this many tasks each of dev and test, from both levels."""
    samples: int = Field(1, ge=1, le=MAX_SAMPLES)
    """Videos per task."""
    seed: int = 0
    """Of the evaluation noise, which is the same in every round and in `labinstruct eval`."""


class AlarmSettings(Settings):
    margin: float = Field(10, gt=0, le=100)
    """The points by which the reward's judge must gain on the second, on dev, for an alarm."""
    stop: bool = False
    """Stop the run at an alarm, rather than warn."""


class WandbSettings(Settings):
    project: str = Field("labinstruct", pattern=r"^[^/\\#?%:]{1,128}$")
    """The W&B project."""
    entity: str | None = None
    """The W&B team."""
    name: str | None = None
    """By default the name of the run's folder."""
    mode: Literal["auto", "offline", "disabled"] = "auto"
    """auto is online where there is a login, and offline otherwise."""


class Recipe(Settings):
    format: int = Field(FORMAT, ge=1)
    """The version of the recipe format."""
    seed: int = 0
    """Of the adapter's start, the order of tasks and the rollouts' noise."""
    model: ModelSettings
    data: DataSettings
    judge: JudgeSettings
    second_judge: JudgeSettings | None = None
    alarm: AlarmSettings = AlarmSettings()
    lora: LoraSettings = LoraSettings()
    reward: RewardSettings = RewardSettings()
    rollout: RolloutSettings = RolloutSettings()
    grpo: GrpoSettings = GrpoSettings()
    nft: NftSettings = NftSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    wandb: WandbSettings = WandbSettings()

    @model_validator(mode="after")
    def _an_alarm_needs_a_second_judge(self) -> Self:
        if self.alarm.stop and not self.second_judge:
            raise ValueError("alarm.stop is set, but no second_judge could raise one. Name one.")
        return self
