"""How a model's weights are loaded."""

from typing import Literal

from labinstruct.schema import Settings


class LoadingSettings(Settings):
    revision: str | None = None
    """A commit or tag of a model on the Hub. By default the newest, or the one being resumed."""
    offload: Literal["none", "encoders", "all"] = "none"
    """What waits on the CPU while it is idle: the encoders and the VAE, or transformers too."""
    vae_tiling: bool = False
    """Encode and decode in tiles. It saves memory, and changes the pixels a little."""
    safety_checker: bool = True
    """false turns off the checker of a Cosmos3 checkpoint that has one. Read NVIDIA's licence."""


PLAIN = LoadingSettings()
