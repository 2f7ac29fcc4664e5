"""Each open model's default settings, and the settings that it can take."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from labinstruct.errors import InputError
from labinstruct.models import negative_prompts
from labinstruct.models.canvas import (
    Canvas,
    Size,
    cosmos_canvas,
    ltx_canvas,
    minimax_canvas,
    same_area,
    wan_5b_canvas,
)
from labinstruct.models.negative_prompts import InLibrary, Published
from labinstruct.models.settings import MAX_FRAMES, FrameCounts, GenerationSettings


@dataclass(frozen=True)
class ModelSpec:
    family: str
    """Names its class in stock.py, and the snippet of its model card."""
    paper: GenerationSettings
    canvas: Canvas
    frames: range
    side_multiple: int
    supported_sizes: tuple[Size, ...] = ()
    """Where its maker lists them. Each stands for its area, in any shape."""
    first_canvas: Canvas | None = None
    """That of the first defaults, if it was another."""
    negative_prompt: InLibrary | Published | None = None
    """Its vendor's."""
    token_multiple: int = 1
    min_steps: int = 1
    fixed: Mapping[str, float] = field(default_factory=dict)
    """Settings that have one legal value."""
    unused: tuple[str, ...] = ()
    json_captions: bool = False
    """It was trained on them, and the paper rewrote its instructions into them."""
    vae_can_wait_on_cpu: bool = True
    needs: Mapping[str, str] = field(default_factory=dict)
    """Modules beyond our own dependencies, each with what to tell pip."""

    def check(self, settings: GenerationSettings, prefix: str) -> None:
        """Refuse what the pipeline would round or ignore, or find only once it is loaded."""

        def refusal(key: str, value: object, remedy: str) -> InputError:
            name = key.replace("_", "-") if prefix == "--" else key
            return InputError(f"{prefix}{name} is {value!r}. This model {remedy}.")

        if (settings.height is None) != (settings.width is None):
            raise InputError(f"Set both {prefix}height and {prefix}width, or neither.")
        side = self.side_multiple
        multiples = {"height": side, "width": side, "text_tokens": self.token_multiple}
        for key, value in settings.of_videos().items():
            if key in multiples and value % multiples[key]:
                raise refusal(key, value, f"needs a multiple of {multiples[key]}")
            if value != self.fixed.get(key, value):
                raise refusal(key, value, f"takes only {self.fixed[key]}")
            if key in self.unused:
                raise refusal(key, value, "has no such setting: leave it out")
            if key == "steps" and value < self.min_steps:
                raise refusal(key, value, f"needs at least {self.min_steps}")
        for _, count in settings.frames:
            if count not in self.frames:
                raise refusal("frames", count, self._legal_frames(count))

    def _legal_frames(self, near: int) -> str:
        legal = self.frames
        nearest = [n for n in legal if n < near][-1:] + [n for n in legal if n > near][:1]
        return (
            f"makes {legal.step}n + {legal.start % legal.step} frames, from {legal[0]} to "
            f"{legal[-1]}: use {' or '.join(map(str, nearest))}"
        )


WAN = ModelSpec(
    family="wan",
    paper=GenerationSettings(
        frames=FrameCounts(L1=65, L2=193), fps=16, steps=30, guidance=5, shift=5
    ),
    canvas=same_area,
    frames=range(1, MAX_FRAMES + 1, 4),
    side_multiple=16,
    supported_sizes=((832, 480), (1280, 720)),
    negative_prompt=negative_prompts.WAN,
)
# Its attention takes the last 512 tokens to be text and the rest to be the photo.
WAN_2_1 = replace(WAN, fixed={"text_tokens": 512})
WAN_5B = replace(
    WAN,
    # The paper did not run this model. These are the same 4 and 12 seconds at its own rate.
    paper=GenerationSettings(frames=FrameCounts(L1=97, L2=289), fps=24).over(WAN.paper),
    canvas=wan_5b_canvas,
    first_canvas=same_area,
    frames=range(5, MAX_FRAMES + 1, 4),
    side_multiple=32,
    supported_sizes=((1280, 704),),
)
LTX = ModelSpec(
    family="ltx",
    paper=GenerationSettings(
        frames=FrameCounts(L1=97, L2=289), fps=24, steps=30, guidance=3, text_tokens=1024
    ),
    canvas=ltx_canvas,
    frames=range(9, MAX_FRAMES + 1, 8),
    side_multiple=32,
    negative_prompt=negative_prompts.LTX,
    token_multiple=128,  # its connectors pad the text with whole sets of 128 registers
    min_steps=2,  # the schedule of a single step is 0 / 0
)
COSMOS = ModelSpec(
    family="cosmos",
    # The paper asked for 96 and 288 frames, which the VAE cannot hold.
    paper=GenerationSettings(
        frames=FrameCounts(L1=97, L2=289), fps=24, steps=35, guidance=6, shift=10
    ),
    canvas=cosmos_canvas,
    frames=range(5, MAX_FRAMES + 1, 4),
    side_multiple=16,
    supported_sizes=((320, 192), (832, 480), (1280, 720), (1360, 768)),
    negative_prompt=negative_prompts.COSMOS,
    unused=("text_tokens",),
)
MINIMAX = ModelSpec(
    family="minimax",
    # The paper's 30 counts noise levels, the final 0 among them.
    paper=GenerationSettings(frames=FrameCounts(L1=124, L2=294), fps=24, steps=29, guidance=1),
    canvas=minimax_canvas,
    frames=range(124, 346, 17),
    side_multiple=32,
    fixed={"fps": 24, "guidance": 1},
    unused=("negative_prompt", "negative_prompt_file", "text_tokens"),
    needs={"torchvision": "torchvision"},  # for its processor
)
LINGBOT = ModelSpec(
    family="lingbot",
    paper=GenerationSettings(
        frames=FrameCounts(L1=97, L2=289), fps=24, steps=40, guidance=3, shift=3
    ),
    canvas=minimax_canvas,
    frames=range(5, MAX_FRAMES + 1, 4),
    side_multiple=16,
    unused=("text_tokens",),
    json_captions=True,
    vae_can_wait_on_cpu=False,  # its pipeline would decode there
    needs={
        "torchvision": "torchvision",  # the package imports it without declaring it
        "lingbot_video": "git+https://github.com/Robbyant/lingbot-video",
    },
)
