"""What the tests' forked processes start with. Each would spend seconds on these imports."""

import gc
from importlib import import_module

MODULES = [
    "labinstruct.cli.eval",
    "labinstruct.cli.generate",
    "labinstruct.cli.train",
    "labinstruct.distributed.torch_world",
    "labinstruct.models.families.wan",
    "labinstruct.reward.judges.api",
    "labinstruct.train.setup",
    "openai.resources.chat",
    "pytest",
    "tests.support.pipelines",
    "wandb",
]

for name in MODULES:
    import_module(name)
gc.freeze()  # a collection in a fork would otherwise walk through all of it, and so copy it
