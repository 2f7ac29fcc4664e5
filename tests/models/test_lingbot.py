"""LingBot Video, on a tiny instance of its package's classes. Skipped without that package."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from labinstruct import load_tasks
from labinstruct.models.lora import Lora
from labinstruct.models.registry import Model
from labinstruct.models.settings import PLAIN, GenerationSettings, LoadingSettings
from labinstruct.sim import networks
from labinstruct.video.clip import Clip
from tests.support import sampling
from tests.support.accelerator import on_fake_accelerator
from tests.support.data import edit_json
from tests.support.families import SIZE, SPECIAL, WIDTH, WORDS, language_model, tokenizer
from tests.support.sampling import (
    flow_of,
    gain_from_training_for_redness,
    grpo_on,
    stochastic_step,
    with_noise,
    without_noise,
)

lingbot_video = pytest.importorskip("lingbot_video", reason="see docs/models.md")

EXPERTS = {
    "dense": {},
    "moe": {"num_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
}
both_models = pytest.mark.parametrize("name", EXPERTS)


def tiny_pipeline(experts):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), WIDTH)
    vision = {"depth": 1, "num_heads": 2, "num_position_embeddings": 16}
    marks = zip(("vision_start", "vision_end", "image", "video"), SPECIAL, strict=True)
    qwen = transformers.Qwen3VLConfig(
        text_config={**language_model(1), "rope_parameters": rope},
        vision_config={**sizes, **vision, "deepstack_visual_indexes": [0]},
        tie_word_embeddings=True,  # the pipeline drops the head before it is saved
        **{f"{name}_token_id": WORDS.index(token) for name, token in marks},
    )
    transformer = lingbot_video.LingBotVideoTransformer3DModel(
        depth=2,
        num_attention_heads=2,
        axes_dims=(4, 2, 2),
        freq_dim=8,
        **dict.fromkeys(
            ("hidden_size", "intermediate_size", "moe_intermediate_size", "text_dim"), WIDTH
        ),
        **experts,
    )
    for name, weight in transformer.named_parameters():
        if re.search(r"\.(experts|router)\.|scale_shift_table", name):  # built empty, or as 0
            torch.nn.init.normal_(weight, std=0.5)
    return lingbot_video.LingBotVideoImageToVideoPipeline(
        transformer=transformer,
        vae=networks.vae(),
        text_encoder=transformers.Qwen3VLForConditionalGeneration(qwen),
        processor=transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(patch_size=16),
            tokenizer(),
            transformers.Qwen3VLVideoProcessor(),
        ),
        # Of first order and uncorrected, UniPC is Euler.
        scheduler=lingbot_video.FlowUniPCMultistepScheduler(
            solver_order=1, disable_corrector=list(range(10))
        ),
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("lingbot")
    for name, experts in EXPERTS.items():
        pipeline = tiny_pipeline(experts)
        pipeline.save_pretrained(root / name)
        settings = "fps = 8\nframes = { L1 = 9, L2 = 13 }\nshift = 3"
        (root / name / "generation.toml").write_text(SIZE + settings)
    return root


@pytest.fixture(autouse=True)
def json_captions(data, recipe, tmp_path):
    for spec in tmp_path.glob("*/specs/*.json"):
        edit_json(spec, lambda s: s.update(prompt_for_gen=json.dumps({"do": s["prompt_for_gen"]})))


@pytest.fixture
def load(models, data):
    def loaded(name, dtype="float32", loading=PLAIN, **settings):
        model, task = Model.find(str(models / name)), load_tasks(data)[0]
        params = model.params(task, model.complete(GenerationSettings(**settings)))
        return sampling.load(model, dtype, loading), task, params

    return loaded


@pytest.fixture
def generate(cli, models, data, tmp_path):
    def run(*flags, model=models / "moe"):
        places = ["--model", model, "--data", data, "--out", tmp_path / "videos"]
        return cli("generate", *places, "--level", "L1", *flags)

    return run


def test_generate_gives_the_video_of_the_packages_own_pipeline(generate, models, data, tmp_path):
    task = load_tasks(data)[0]
    task.photo().resize((64, 32)).save(task.first_frame)
    result = generate("--guidance", 3, "--shift", 5, model=models / "dense")
    assert result.status == 0

    pipeline = tiny_pipeline(EXPERTS["dense"])
    pixels = pipeline.preprocess_image(task.photo(), 32, 64)
    seed = json.loads((tmp_path / "videos/t1_L1/meta.json").read_text())["task_seed"]
    [frames] = pipeline(
        task.instruction,
        task.photo(),
        cond_latent=pipeline.encode_image_latent(pixels, torch.Generator().manual_seed(0)),
        height=32,
        width=64,
        num_frames=9,
        num_inference_steps=4,
        guidance_scale=3,
        shift=5,
        generator=torch.Generator().manual_seed(seed),
    ).frames
    assert Clip.of(frames, 8).to_mp4() == (tmp_path / "videos/t1_L1/video.mp4").read_bytes()


def test_without_settings_of_its_own_it_gets_the_papers(models, data, tmp_path):
    shutil.copytree(models / "moe", tmp_path / "m", ignore=shutil.ignore_patterns("*.toml"))
    model, task = Model.find(str(tmp_path / "m")), load_tasks(data)[1]
    Image.new("RGB", (1920, 1080)).save(task.first_frame)
    params = model.params(task, model.complete(GenerationSettings()))
    assert (params.frames, params.fps, params.steps, params.guidance, params.shift) == (
        289,
        24,
        40,
        3,
        3,
    )
    assert (params.width, params.height) == (848, 480)


def test_bad_input_is_refused_before_the_weights_load(generate, models, tmp_path, monkeypatch):
    no_weights = shutil.ignore_patterns("*.safetensors")
    model = shutil.copytree(models / "moe", tmp_path / "m", ignore=no_weights)
    results = {
        "use 5 or 9": generate("--frames", 6, model=model),
        "--text-tokens is 64": generate("--text-tokens", 64, model=model),
        "Use 'encoders'": generate("--offload", "all", model=model),
    }
    schedule = model / "scheduler/scheduler_config.json"
    edit_json(schedule, lambda config: config.update(_class_name="DMDStudentScheduler"))
    results["not distilled"] = generate(model=model)
    monkeypatch.setenv("LINGBOT_FUSED_QKV_LINEAR", "1")
    results["bypasses adapters"] = generate(model=model)
    monkeypatch.setitem(sys.modules, "lingbot_video", None)
    results["pip install git+https://github.com/Robbyant/lingbot-video"] = generate(model=model)
    for message, result in results.items():
        assert (result.status, message in result.err) == (2, True), result.err


@both_models
@pytest.mark.parametrize("settings", [{}, {"guidance": 3, "shift": 5}], ids=str)
def test_without_noise_the_sampler_equals_the_packages_pipeline(load, name, settings):
    family, task, params = load(name, **settings)
    flow = flow_of(family, task, params)
    latents = without_noise(flow, 6, 7)
    ours, stock = flow.decode(latents)[1].pixels, family.generate(task, params, seed=7).pixels
    assert (ours.shape, stock.std() > 10) == ((9, 32, 64, 3), True)
    assert np.abs(ours.astype(int) - stock).max() <= 1
    assert (ours != stock).mean() < (5e-3 if name == "moe" else 5e-4)  # its experts run in bf16


def test_the_photos_latents_are_outside_the_log_probability(load):
    family, task, params = load("moe")
    flow = flow_of(family, task, params)
    _, [taken] = with_noise(flow, [1], range(1, 2))
    photo = torch.zeros_like(taken.x_next)
    photo[:, :, 0] = 1
    gaussian = stochastic_step(flow, taken.x_t + photo, 1)
    assert gaussian.log_prob(taken.x_next + photo) == taken.log_prob
    assert gaussian.log_prob(taken.x_next + photo.roll(1, dims=2)) != taken.log_prob


@both_models
def test_in_bfloat16_with_the_memory_savers_on_every_layer_gets_a_gradient(load, name):
    loading = LoadingSettings(offload="encoders", vae_tiling=True)
    family, task, params = load(name, "bfloat16", loading, steps=2)
    lora = Lora(family, rank=4, alpha=12, seed=0)
    family.transformers["transformer"].enable_gradient_checkpointing()
    flow = flow_of(family, task, params)
    latents, [taken] = with_noise(flow, [1], range(1))
    log_prob = stochastic_step(flow, taken.x_t, 0).log_prob(taken.x_next)
    assert log_prob == taken.log_prob
    log_prob.backward()
    gradients = [weight.grad for key, weight in lora.weights.items() if "lora_B" in key]
    assert len(gradients) == 2 * (4 + 3)  # two blocks, of attention and feed-forward layers
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
    assert flow.decode(latents)[0].pixels.shape == family.generate(task, params, 0).pixels.shape


def test_training_raises_a_pixel_reward_and_changes_only_the_adapter(load):
    family, task, params = load("moe", steps=2, frames=5, width=16, height=16)
    flow = flow_of(family, task, params)
    parts = [p for p in family.pipeline.components.values() if isinstance(p, torch.nn.Module)]
    frozen = [(weight, weight.clone()) for part in parts for weight in part.parameters()]
    lora = Lora(family, rank=4, alpha=12, seed=0)

    assert gain_from_training_for_redness(flow, lora, grpo_on(lora, range(1)), steps=16) > 3
    assert all(torch.equal(weight, copy) for weight, copy in frozen)


def test_training_refuses_a_kernel_without_gradients(models, train, run, monkeypatch):
    monkeypatch.setenv("LINGBOT_MOE_EXPERT_BACKEND", "sglang_triton")
    result = train("--model.path", models / "moe")
    assert (result.status, "Unset it" in result.err) == (2, True)
    assert not (run.path / "eval").exists()


def test_a_run_starts_at_ratio_one_and_its_card_gives_the_trained_models_video(
    models, cli, train, run, recipe, tmp_path, monkeypatch
):
    short = ["--train.steps-per-round", 1, "--rollout.tasks-per-step", 1, "--eval.limit", 1]
    assert train("--model.path", models / "moe", "--eval.guidance", 3, *short).status == 0
    assert [row["train/fresh_ratio_error"] for row in run.steps] == [0]
    before, after = sorted(run.path.glob("eval/*/test/videos/*/video.mp4"))
    [task] = [task for task in load_tasks(recipe.parent / "test") if task.id == after.parent.name]

    assert cli("export", run.path, "--out", tmp_path / "adapter").status == 0
    monkeypatch.chdir(tmp_path / "adapter")
    snippet = re.search(r"```python\n(.*?)```", (tmp_path / "adapter/README.md").read_text(), re.S)
    assert not re.search(r"(from|import) labinstruct", snippet[1])
    names = {}
    exec(snippet[1], names)
    model = Model.find(str(models / "moe"))
    params = model.params(task, model.defaults)
    seed = json.loads(after.with_name("meta.json").read_text())["task_seed"]
    frames = names["generate"](params.fit(task.photo()), task.instruction, params.frames, seed)
    assert Clip.of(frames, params.fps).to_mp4() == after.read_bytes() != before.read_bytes()

    places = ["--model", model.name, "--data", recipe.parent / "test", "--out", tmp_path / "again"]
    cli("generate", *places, "--lora", ".", "--guidance", 3, "--level", task.level)
    assert (tmp_path / "again" / task.id / "video.mp4").read_bytes() == after.read_bytes()


@pytest.mark.parametrize("objective", ["grpo", "nft"])
def test_the_dense_model_trains_on_the_fake_accelerator(train, run, models, objective, monkeypatch):
    monkeypatch.setattr(
        "labinstruct.train.rollout.group_advantages", lambda *_: [1.0, -1.0, 0.0, 0.0]
    )
    flags = ["--train.objective", objective, "--model.gradient-checkpointing", "true"]
    with on_fake_accelerator():
        result = train("--model.path", models / "dense", "--train.steps-per-round", 1, *flags)
    assert result.status == 0, result.err
    assert run.steps[0]["train/updates"] == 2


@both_models
def test_only_the_dense_model_can_be_rehearsed(train, models, name):
    """Which expert a token goes to depends on the weights."""
    result = train("--model.path", models / name, "--dry-run", "--json")
    assert result.status == 0
    assert bool(result.json["rehearsal"]) == (name == "dense"), result.json["notes"]
