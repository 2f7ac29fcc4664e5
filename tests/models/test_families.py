"""What holds for every model family, shown on a tiny instance of its real pipeline class."""

import re
import shutil

import numpy as np
import pytest
import torch

from labinstruct import InputError, load_tasks
from labinstruct.models.loading import load_family
from labinstruct.models.lora import Lora
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.models.placement import networks, place
from labinstruct.models.settings import GenerationSettings, LoadingSettings
from labinstruct.seeds import derive_seed
from labinstruct.video.clip import Clip
from tests.support.families import MODELS, USERS_FAMILIES, TinyModels
from tests.support.marks import slow_unless
from tests.support.sampling import (
    flow_of,
    gain_from_training_for_redness,
    grpo_on,
    stochastic_step,
    with_noise,
    without_noise,
)

GUIDED = {"guidance": 4, "negative_prompt": "blue"}
NAMES = [*MODELS, *USERS_FAMILIES]
every_model = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def clips(monkeypatch):
    """What went into each MP4 file, by the file's content: encoding loses detail."""
    seen, encode = {}, Clip.to_mp4

    def to_mp4(clip):
        seen[content := encode(clip)] = clip
        return content

    monkeypatch.setattr(Clip, "to_mp4", to_mp4)
    return seen


def steered(name):
    """Settings that differ from the model's own. H3 has no guidance."""
    return {"shift": 5} if name == "minimax" else {"shift": 5, **GUIDED}


def distance(clip, other):
    return np.abs(clip.pixels.astype(int) - other.pixels).max()


def equal_but_for_rounding(clip, other):
    """Only pixels that lay on the edge between two of the 256 levels may differ."""
    return distance(clip, other) <= 1 and (clip.pixels != other.pixels).mean() < 5e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, settings) for name in NAMES for settings in ({}, steered(name))),
        ("cosmos-native", {"guidance": 0.5}),
        pytest.param("ltx-deep", {"steps": 2, **GUIDED}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_without_noise_the_sampler_equals_the_diffusers_pipeline(tiny, name, settings):
    family, task, params = tiny.load(name, **settings)
    flow = flow_of(family, task, params)
    latents = without_noise(flow, 6, 7)
    ours, theirs = flow.decode(latents)[1], family.generate(task, params, seed=7)
    assert ours.pixels.shape == (params.frames, params.height, params.width, 3)
    assert len(flow.sigmas) == params.steps + 1
    assert theirs.pixels.std() > 10
    assert equal_but_for_rounding(ours, theirs)


@pytest.mark.thorough
@every_model
def test_each_setting_changes_the_video(tiny, name):
    family, task, params = tiny.load(name, steps=3, **steered(name))
    video = family.generate(task, params, seed=7)
    assert distance(video, family.generate(task, params, seed=8)) > 10
    for key, value in {"shift": 1, "guidance": 9, "negative_prompt": "empty"}.items():
        if key in steered(name):
            changed = params.model_copy(update={key: value})
            assert distance(video, family.generate(task, changed, seed=7)) > 0, key


@every_model
def test_only_what_the_policy_chooses_is_in_the_log_probability(tiny, name):
    family, task, params = tiny.load(name)
    flow = flow_of(family, task, params)
    _, [taken] = with_noise(flow, [1], range(1, 2))
    gaussian = stochastic_step(flow, taken.x_t, 1)
    assert gaussian.log_prob(taken.x_next + ~flow.latent_mask) == taken.log_prob
    assert gaussian.log_prob(taken.x_next + flow.latent_mask) != taken.log_prob

    # Channels x latent frames x height x width, less the photo's frame where it is held.
    chosen = {"5b": 16 * 1 * 4 * 4, "ltx": 8 * 1 * 1 * 2, "cosmos": 16 * 2 * 4 * 8}
    chosen |= {"2.1": 16 * 2 * 4 * 4, "a14b": 16 * 2 * 4 * 4, "minimax": 4 * 37 * 2 * 4}
    chosen |= {"hunyuan": 4 * 3 * 2 * 4}
    assert flow.latent_mask.sum() == chosen[name]
    [plain], [moved] = flow.decode(taken.x_next), flow.decode(taken.x_next + ~flow.latent_mask)
    assert distance(plain, moved) == 0


@pytest.mark.parametrize("name", ["ltx", "minimax"])
def test_the_soundtrack_gets_no_noise_and_is_replayed_as_it_was(tiny, name):
    family, task, params = tiny.load(name)
    flow = flow_of(family, task, params)
    _, [first, second] = with_noise(flow, [1, 2], range(1, 3))
    dt = flow.sigmas[1] - flow.sigmas[2]
    plain = first.x_t - dt * flow.velocity(first.x_t, 1)
    torch.testing.assert_close(
        first.x_next[:, ~flow.latent_mask], plain[[0, 0]][:, ~flow.latent_mask]
    )

    stale_sound = torch.where(flow.latent_mask, second.x_t, first.x_t)
    for latents, replays in ((second.x_t, True), (stale_sound, False)):
        log_prob = stochastic_step(flow, latents, 2).log_prob(second.x_next)
        assert torch.equal(log_prob, second.log_prob) is replays


@pytest.mark.thorough
@every_model
def test_a_flow_is_the_same_after_other_work(tiny, name):
    family, task, params = tiny.load(name)
    flow = flow_of(family, task, params)
    before, _ = with_noise(flow, [1], range(1, 2))
    other = params.model_copy(update={"steps": 2, "shift": 1, "height": 64})
    flow_of(family, task, other)
    family.generate(task, other, seed=0)
    assert torch.equal(with_noise(flow, [1], range(1, 2))[0], before)
    assert torch.equal(with_noise(flow_of(family, task, params), [1], range(1, 2))[0], before)


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_unless(MODELS, NAMES))
def test_training_raises_a_pixel_reward_and_changes_only_the_adapter(tiny, name):
    family, task, params = tiny.load(name)
    flow = flow_of(family, task, params)
    parts = [p for p in family.pipeline.components.values() if isinstance(p, torch.nn.Module)]
    frozen = [(weight, weight.clone()) for part in parts for weight in part.parameters()]
    lora = Lora(family, rank=4, alpha=12, seed=0)
    start = {key: weight.clone() for key, weight in lora.weights.items()}

    assert gain_from_training_for_redness(flow, lora, grpo_on(lora, range(2)), steps=12) > 3
    assert all(torch.equal(weight, copy) for weight, copy in frozen)
    assert [key for key, weight in lora.weights.items() if torch.equal(weight, start[key])] == []
    assert len({key.split(".")[0] for key in start}) == (2 if name == "a14b" else 1)


@pytest.mark.thorough
@every_model
def test_a_run_starts_at_ratio_one_and_its_card_gives_the_trained_models_video(
    tiny, name, cli, train, run, recipe, clips, tmp_path, monkeypatch
):
    settings = [
        part
        for table in ("rollout", "eval")
        for key, value in {"steps": 3, **steered(name)}.items()
        for part in (f"--{table}.{key.replace('_', '-')}", value)
    ]
    short = ["--train.steps-per-round", 1, "--rollout.tasks-per-step", 1, "--eval.limit", 1]
    assert train(*tiny.flags(name), *settings, *short).status == 0
    assert [row["train/fresh_ratio_error"] for row in run.steps] == [0]

    assert cli("export", run.path, "--out", tmp_path / "adapter").status == 0
    monkeypatch.chdir(tmp_path / "adapter")
    snippet = re.search(r"```python\n(.*?)```", (tmp_path / "adapter/README.md").read_text(), re.S)
    assert set(re.findall(r"^(?:from|import) (\w+)", snippet[1], re.M)) == {"torch", "diffusers"}
    names = {}
    exec(snippet[1], names)

    before, after = sorted(run.path.glob("eval/*/test/videos/*/video.mp4"))
    [task] = [task for task in load_tasks(recipe.parent / "test") if task.id == after.parent.name]
    model, seed = tiny.model(name), derive_seed(0, "evaluation", task.id)
    complete = model.complete(GenerationSettings(steps=3, **steered(name)))
    params = model.params(task, complete)
    assert snippet[1] == model.usage(complete) + "\n"
    base, trained = clips[before.read_bytes()], clips[after.read_bytes()]
    assert not equal_but_for_rounding(base, trained)

    frames = names["generate"](params.fit(task.photo()), task.instruction, params.frames, seed)
    assert equal_but_for_rounding(Clip.of(frames, params.fps), trained)
    offloaded = PipelineGenerator.open(
        model, complete, tmp_path / "adapter", LoadingSettings(offload="all")
    )
    assert equal_but_for_rounding(offloaded.generate(task, seed), trained)


@every_model
def test_the_ratio_is_one_in_bfloat16_with_the_memory_savers_on(tiny, name):
    loading = LoadingSettings(offload="encoders", vae_tiling=True)
    family, task, params = tiny.load(name, "bfloat16", loading, steps=2)
    lora = Lora(family, rank=4, alpha=12, seed=0)
    for transformer in family.transformers.values():
        transformer.enable_gradient_checkpointing()
    flow = flow_of(family, task, params)
    latents, [taken] = with_noise(flow, [1], range(1))
    log_prob = stochastic_step(flow, taken.x_t, 0).log_prob(taken.x_next)
    assert log_prob == taken.log_prob
    log_prob.backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in lora.weights.values())
    assert flow.decode(latents)[0].pixels.shape == family.generate(task, params, 0).pixels.shape


@pytest.mark.parametrize("name", ["5b", "ltx", "cosmos"])  # H3's VAE always tiles
def test_a_video_wider_than_a_tile_is_decoded_in_tiles(tiny, name):
    def video(seed, tiling):
        loading = LoadingSettings(vae_tiling=tiling)
        family, task, params = tiny.load(name, loading=loading, steps=2, height=32, width=576)
        return family.generate(task, params, seed).pixels.astype(int)

    whole, tiled, other = video(0, False), video(0, True), video(1, False)
    assert 0 < np.abs(whole - tiled).mean() < np.abs(whole - other).mean() / 3


def test_a_transformer_that_is_trained_cannot_be_offloaded(train):
    result = train("--model.offload", "all")
    assert (result.status, "encoders" in result.err) == (2, True)


def test_h3_loads_from_a_moved_folder_and_names_a_part_that_is_missing(tmp_path):
    tiny = TinyModels(tmp_path)
    tiny.folder("minimax").rename(tmp_path / "moved")
    family, task, params = tiny.load("moved", steps=1)
    assert len(family.generate(task, params, seed=0).pixels) == 124
    shutil.rmtree(tmp_path / "moved" / "vae")
    with pytest.raises(InputError, match="vae did not load"):
        tiny.load("moved")


@every_model
def test_every_adapter_weight_lies_in_a_named_block(tiny, name):
    family, _, _ = tiny.load(name)
    lora = Lora(family, rank=4, alpha=12, seed=0)
    modules = [module for each in family.transformers.values() for module in each.modules()]
    blocks = [module for module in modules if type(module).__name__ in family.block_classes]
    assert {type(block).__name__ for block in blocks} == set(family.block_classes)
    assert set(lora.weights.values()) <= {w for block in blocks for w in block.parameters()}


def test_offloaded_weights_go_back_to_the_memory_that_they_were_loaded_into(tiny):
    """To torch, cpu:1 is another device, so a visit to it makes copies, as one to a GPU does."""
    model, loading, device = (
        tiny.model("2.1"),
        LoadingSettings(offload="all"),
        torch.device("cpu", 1),
    )
    family = load_family(model, device, "float32", loading)
    weights = [weight for part in networks(family).values() for weight in part.parameters()]
    before = [weight.data_ptr() for weight in weights]
    place(family, model.spec, device, loading)
    family.generate(tiny.task, model.params(tiny.task, model.defaults), seed=0)
    assert [weight.data_ptr() for weight in weights] == before
