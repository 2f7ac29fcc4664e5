"""The recipe keys in which two runs may differ and still be one experiment."""

from typing import Any

from labinstruct.llm.usage import Limits
from labinstruct.plugins import without_folder
from labinstruct.runs.folder import RunRecord
from labinstruct.schema import flatten

# What answers there is checked by content: the server, the weights and their precision.
REACHING_A_JUDGE = (
    *("base_url", "serve", "gpus", "key_variable", "timeout", "retries", "concurrency"),
    *("device", "cache"),
    *Limits.model_fields,
)
# These keys, or beginnings of keys, change no result except by rounding.
FREE = (
    "train.audit",
    "train.rounds",
    "train.hang_timeout",
    "train.keep_checkpoints",
    "train.velocity_tolerance",
    "grpo.ratio_tolerance",
    "reward.max_failure_share",
    "rollout.batch_size",
    "rollout.keep_encodings",
    "rollout.keep_groups",
    "eval.test_every",
    "eval.reuse_base",  # it is checked against the videos that the run would make
    "model.attention_backend",  # a recipe cannot name one that is quantised
    "model.compile",
    "model.device",
    "model.gradient_checkpointing",
    "model.offload",
    "model.shard",
    *(f"{judge}.{key}" for judge in ("judge", "test_judge", "planner") for key in REACHING_A_JUDGE),
    "second_judge",  # its verdicts say who gave them
    "alarm.",
    "stop.",
    *("sft.max_speed_ratio", "sft.best_share"),  # the clips that they let in are among the inputs
    "wandb.",
)
# These name things whose content is among the inputs, so that a folder may be moved.
FINGERPRINTED = (
    *("model.path", "model.revision", "model.frozen_lora", "lora.init"),
    *("judge.prompt_file", "test_judge.prompt_file"),
    *("data.train", "data.dev", "data.test", "data.clips"),
)
SEEDS = ("seed", "eval.seed", "final_eval.seed")


def experiment_of(record: RunRecord) -> dict[str, Any]:
    """Return the settings that can change a run's results, and the fingerprints of its inputs."""
    recipe = record.recipe.model_dump()
    terms = recipe["reward"].pop("terms", [])
    values = {
        key: without_folder(value) if isinstance(value, str) and ".py:" in value else value
        for key, value in flatten(recipe).items()
        if key == "train.rounds" or not key.startswith(FREE)
    }
    weights = (f"{term['function'].rpartition(':')[2]}={term['weight']:g}" for term in terms)
    values["reward.terms"] = ", ".join(sorted(weights)) or None
    values |= {f"the content of {key}": each for key, each in record.inputs.items()}
    return values | {f"the code of the reward term {k}": v for k, v in record.reward_code.items()}
