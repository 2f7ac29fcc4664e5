"""A recipe: every setting of a training run. The docstrings are its --help and its manual."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, create_model, field_validator, model_validator

from labinstruct.data.task import Level
from labinstruct.eval.planner import PlannerSettings
from labinstruct.eval.samples import MAX_SAMPLES
from labinstruct.liveness import HANG_TIMEOUT, MAX_HANG_TIMEOUT
from labinstruct.models.settings import LoadingSettings, SegmentSettings, StepwiseSettings
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.terms import RewardSettings
from labinstruct.schema import Names, Settings
from labinstruct.train.objective_settings import OBJECTIVES, ObjectiveName

FORMAT = 1


class ModelSettings(LoadingSettings):
    """These keys choose the base model, and how it is loaded."""

    is_trained: ClassVar[bool] = True

    path: str = Field(min_length=1)
    """The base model: a folder, a Hub id, or a short name such as wan2.2."""
    offload: Literal["none", "encoders"] = "none"
    """With encoders, the text and image encoders and the VAE stay on the CPU while idle."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Precision of the frozen weights and of the passes. On a GPU, auto is bfloat16. The adapter's
    weights are kept in float32."""
    gradient_checkpointing: bool = False
    """Compute each transformer block again in the backward pass, which saves memory."""

    @model_validator(mode="after")
    def _eight_bits_can_train(self) -> Self:
        if self.quantised_attention:
            raise ValueError(
                f"model.attention_backend is {self.attention_backend!r}, which has no backward "
                "pass. Choose another, and use this one only in `eval` and `generate`."
            )
        return self


class LoraSettings(Settings):
    """These keys describe the LoRA adapter that is trained."""

    rank: int = Field(32, ge=1, le=1024)
    """Rank of the adapter."""
    alpha: float = Field(64, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    target_modules: Names | None = Field(None, min_length=1)
    """The layers to adapt, as ends of their names (such as to_q) or as regular expressions. By
    default, the attention and feed-forward layers are adapted."""
    init: str | None = None
    """The adapter from which training starts: a checkpoint, an export or a .safetensors file."""


class DataSettings(Settings):
    """These keys name the data folders."""

    train: str = Field(min_length=1)
    """Data folder of the training tasks."""
    dev: str | None = Field(None, min_length=1)
    """Data folder of the validation tasks, which choose the round to export. By default, the
    tasks of some source videos are taken out of data.train for this."""
    dev_tasks: int = Field(64, ge=1)
    """Without data.dev, about this many tasks become dev, but not over a fifth of data.train."""
    test: str = Field(min_length=1)
    """Data folder of the held-out test tasks. Their scores are reported, and choose nothing."""
    clips: str | None = Field(None, min_length=1)
    """The --out folder of a `labinstruct eval` of data.train. Supervised training then learns from
    its best videos, and not from the reference clips."""
    level: Level | None = None
    """Train only on the tasks of this level. Evaluation still covers both levels."""
    only_prepared: bool = False
    """Leave out the tasks that have no first frame yet."""


class RolloutSettings(SegmentSettings):
    """These keys say how the training videos are sampled."""

    stepwise: bool = False
    """Train on one planned segment of a long task at a time. A group shares the segments before
    it, and is rewarded by that segment's questions. Supervised training always has whole videos."""
    tasks_per_step: int = Field(8, ge=1, le=4096)
    """Number of groups in one step, over all processes. A group is the videos of one task."""
    group_size: int = Field(8, le=1024)
    """Number of videos of one task that are compared with each other."""
    batch_size: int = Field(1, ge=1)
    """Number of videos in one forward or backward pass."""
    window_start: int | None = Field(None, ge=0)
    """Index of the first denoising step that is trained, counted from 0. By default, the window
    starts as early as it can while it still reaches the model's last expert."""
    window_size: int = Field(2, ge=1)
    """Number of denoising steps that are trained, from window_start."""
    window_draws: int | None = Field(None, ge=1)
    """Each update trains only this many of the window's steps, drawn in turn. A wide window then
    covers more noise levels, and every expert, at the same cost. By default, it trains all."""
    noise: Literal["sde", "cps"] = "sde"
    """The kind of noise that GRPO adds in the trained steps: that of an SDE, or
    coefficient-preserving sampling."""
    noise_level: float = Field(0.7, gt=0, le=2)
    """Strength (eta) of the noise that GRPO adds. With cps, it is at most 1."""
    revisit: float = Field(0, ge=0, lt=1)
    """Share of a step's groups that goes to tasks whose last group had unequal rewards. The number
    of those groups is rounded down."""
    keep_groups: int | None = Field(None, ge=0)
    """Number of groups of each step that stay on disk with their verdicts. By default, all stay."""
    keep_encodings: bool = True
    """Keep each task's encoded text and photo on disk after its step, so that it is encoded only
    once."""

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
    def _cps_has_noise_to_replace(self) -> Self:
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
        start = self.window_start or 0
        return range(start, start + self.window_size)

    @property
    def steps_per_update(self) -> int:
        return min(self.window_draws or self.window_size, self.window_size)


class TrainSettings(Settings):
    """These keys set the objective, the length of the run and the optimiser."""

    objective: ObjectiveName = "grpo"
    """The training objective, whose keys are in the table of the same name. It may also be your own
    class, as file.py:Name or package.module:Name."""
    rounds: int = Field(10, ge=1, le=9999)
    """Number of rounds. Each ends with a checkpoint and an evaluation."""
    steps_per_round: int = Field(20, ge=1)
    """Number of steps in a round. A step samples rollouts, rewards them and updates the adapter."""
    updates_per_step: int = Field(2, ge=1)
    """Number of optimiser updates among which a step's groups are divided. An update needs a group
    whose rewards differ, so a step may make fewer."""
    learning_rate: float = Field(1e-4, gt=0)
    """AdamW learning rate. It is constant after the warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """The learning rate rises linearly, and reaches its full value in the step of this number."""
    weight_decay: float = Field(1e-4, ge=0)
    """AdamW weight decay."""
    max_grad_norm: float = Field(1, gt=0)
    """The gradient's norm is clipped to this value."""
    velocity_tolerance: float | None = Field(None, gt=0)
    """The run stops if a step's first update does not repeat the rollouts' velocities to within
    this relative error. The default is a little above the rounding error of model.dtype."""
    hang_timeout: float = Field(HANG_TIMEOUT, ge=1, le=MAX_HANG_TIMEOUT)
    """A job of several processes ends if one of them makes no progress for this many seconds."""
    keep_checkpoints: int | None = Field(None, ge=1)
    """Keep only the checkpoints of this many latest rounds, and the best on dev. By default, all
    are kept."""
    audit: str | None = None
    """The --out folder of `labinstruct audit`. The run's judge must have passed that audit."""


class EvalSettings(StepwiseSettings):
    """These keys say how dev and test are evaluated after each round."""

    limit: int | None = Field(None, ge=1)
    """Evaluate only this many tasks of dev, and as many of test, taken from both levels."""
    samples: int = Field(1, ge=1, le=MAX_SAMPLES)
    """Number of videos for each task."""
    seed: int = 0
    """Seed of the evaluation noise, which is the same in every round and in `labinstruct eval`."""
    test_every: int = Field(1, ge=1)
    """Evaluate test after every this many rounds. Round 0, the last round and the round that dev
    chooses always get test scores. Dev is evaluated after every round."""
    reuse_base: str | None = None
    """Folder of another run, or of a `labinstruct eval`, whose evaluation of the base model is
    copied instead of being made again. Its origin must match."""


class FinalEvalSettings(StepwiseSettings):
    """With this table, test alone is evaluated twice more: the base model at the start, and the
    round that dev chose at the end. The run reports those scores. No key comes from `[eval]`, so
    an empty table gives the paper's settings."""

    limit: int | None = Field(None, ge=1)
    """Evaluate only this many tasks of test, taken from both levels."""
    samples: int = Field(1, ge=1, le=MAX_SAMPLES)
    """Number of videos for each task."""
    seed: int = 0
    """Seed of the evaluation noise, as in `labinstruct eval`."""


class AlarmSettings(Settings):
    """The alarm says that the model may be fooling its judge. It needs a second judge."""

    margin: float = Field(10, gt=0, le=100)
    """The alarm needs the dev score to rise by this many points more under the reward's judge
    than under the second judge."""
    stop: bool = True
    """Stop the run at an alarm. With false it goes on, and its results record that."""


class StopSettings(Settings):
    """A run stops, or does not start, for each of these reasons. With false it goes on, and its
    results record that."""

    ties: bool = True
    """Nine in ten of the latest groups have equal rewards."""
    weak_rollouts: bool = True
    """The first rollouts score under a third of round 0."""
    still_adapter: bool = True
    """The updates hardly change the adapter."""
    fall_on_dev: bool = True
    """Two rounds in a row are clearly worse on dev than an earlier round."""
    failed_audit: bool = True
    """The judge did not pass train.audit, or that is the audit of another judge. Without an
    audit, this applies to a distilled judge that did not beat its baselines."""
    idle_expert: bool = True
    """One of the model's experts runs in no step of the window."""


class WandbSettings(Settings):
    """These keys describe the run in Weights & Biases."""

    project: str = Field("labinstruct", pattern=r"^[^/\\#?%:]{1,128}$")
    """Name of the W&B project."""
    entity: str | None = None
    """Name of the W&B team or user."""
    name: str | None = None
    """Name of the W&B run. By default, it is the name of the run's folder."""
    group: str | None = None
    """Name of the W&B group, which shows related runs together."""
    tags: Names = ()
    """Tags of the W&B run."""
    mode: Literal["auto", "offline", "disabled"] = "auto"
    """With auto, W&B is online if you are logged in, and offline otherwise."""
    adapter: bool = True
    """Send the chosen adapter to W&B at the end of the run. It may have several gigabytes."""

    @field_validator("tags")
    @classmethod
    def _wandb_takes_the_tags(cls, tags: Names) -> Names:
        if long := [tag for tag in tags if len(tag) > 64]:
            raise ValueError(f"W&B allows 64 characters in a tag. Shorten {long[0]!r}.")
        return tags


class CommonRecipe(Settings):
    """The tables that every objective shares. `Recipe` adds one for each objective."""

    format: int = Field(FORMAT, ge=1)
    """Version of the recipe format."""
    seed: int = 0
    """Seed of the adapter's initial weights, the order of tasks and the rollouts' noise."""
    model: ModelSettings
    data: DataSettings
    judge: JudgeSettings
    second_judge: JudgeSettings | None = None
    test_judge: JudgeSettings | None = None
    planner: PlannerSettings | None = None
    alarm: AlarmSettings = AlarmSettings()
    stop: StopSettings = StopSettings()
    lora: LoraSettings = LoraSettings()
    reward: RewardSettings = RewardSettings()
    rollout: RolloutSettings = RolloutSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    final_eval: FinalEvalSettings | None = None
    wandb: WandbSettings = WandbSettings()
    objective: dict[str, Any] | None = None
    """The table with the keys of your own objective. As a flag, each is --objective.KEY VALUE."""

    @model_validator(mode="after")
    def _only_supervised_training_has_clips(self) -> Self:
        if self.data.clips and not self.is_supervised:
            raise ValueError("data.clips is for supervised training. Add --train.objective sft.")
        return self

    @property
    def judges_by_table(self) -> dict[str, JudgeSettings]:
        """The planner is among them, if it has work."""
        tables = {name: table for name, table in self if isinstance(table, JudgeSettings)}
        return {
            name: each for name, each in tables.items() if name != "planner" or self.is_stepwise
        }

    @property
    def is_stepwise(self) -> bool:
        return any(each and each.stepwise for each in (self.rollout, self.eval, self.final_eval))

    @property
    def judges(self) -> list[JudgeSettings]:
        return list(self.judges_by_table.values())

    def judge_of(self, split: str) -> JudgeSettings:
        """Dev chooses the checkpoint, so it has the reward's judge and never that of test."""
        return self.judge if split == "dev" else self.test_judge or self.judge

    @property
    def is_supervised(self) -> bool:
        entry = OBJECTIVES.get(self.train.objective)
        return entry is not None and entry.is_supervised

    @property
    def objective_settings(self) -> Any:
        return getattr(self, self.train.objective)


if TYPE_CHECKING:
    Recipe = CommonRecipe
else:
    _tables = {name: (entry.settings, entry.settings()) for name, entry in OBJECTIVES.items()}
    Recipe = create_model("Recipe", __base__=CommonRecipe, **_tables)
