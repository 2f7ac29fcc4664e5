"""The adapter's precision, the speed keys, and frames that become bytes on their device."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from labinstruct import load_tasks
from labinstruct.errors import InputError
from labinstruct.estimate.accelerator import DEVICE, FakeAccelerator
from labinstruct.models import Clip, LoadingSettings
from labinstruct.models.families.wan import Wan
from labinstruct.models.loading import PLAIN, load_family
from labinstruct.models.lora import Lora
from labinstruct.models.saved_lora import load_adapter
from labinstruct.models.speed import store_in_float8
from tests.support.families import MODELS, USERS_FAMILIES
from tests.support.runs import Run
from tests.support.sampling import CPU, flow_of

aten = torch.ops.aten
BRIEF = ["--train.steps-per-round", 1, "--eval.limit", 1]


@pytest.fixture
def compiler(monkeypatch):
    """Counts the graphs. They go through autograd's tracing, but are not turned into code."""
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    yield counter
    torch.compiler.reset()


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Wan, "load", lambda *_: pytest.fail("weights were loaded"))


def other_weights(lora, seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(w.shape, generator=generator) / 8 for name, w in lora.weights.items()}


def adapted(tiny, name, dtype="float32", loading=PLAIN, targets=None):
    """Return a family, an adapter that changes its velocity, and a flow."""
    family, task, params = tiny.load(name, dtype, loading)
    lora = Lora(family, rank=4, alpha=12, seed=0, targets=targets)
    store_in_float8(family, loading)
    for key, values in other_weights(lora, seed=0).items():
        lora.weights[key].data = values
    return family, lora, flow_of(family, task, params)


def velocity(flow):
    generator = torch.Generator().manual_seed(0)
    return flow.velocity(torch.randn(1, *flow.latent_mask.shape, generator=generator), 0)


def gradient(flow, lora):
    weights = list(lora.weights.values())
    parts = torch.autograd.grad(velocity(flow).square().mean(), weights, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


class Products(TorchDispatchMode):
    """Collects the dtypes of the matrix products that have the adapter's rank as a side."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten.mm.default and 4 in (*args[0].shape, *args[1].shape):
            self.dtypes.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


def test_the_adapter_computes_in_bfloat16_and_learns_in_float32(tiny):
    _, exact_lora, exact_flow = adapted(tiny, "5b")
    family, lora, flow = adapted(tiny, "5b", "bfloat16")
    family.pipeline.transformer.enable_gradient_checkpointing()
    with Products() as products:
        found = gradient(flow, lora)
    assert (products.dtypes, found.dtype) == ({torch.bfloat16}, torch.float32)
    assert error(found, gradient(exact_flow, exact_lora)) < 0.05


def test_a_layer_that_wan_keeps_in_float32_stays_so_with_its_adapter(tiny):
    _, lora, flow = adapted(tiny, "a14b", "bfloat16", targets=["time_embedder.linear_1"])
    with Products() as products:
        gradient(flow, lora)
    assert products.dtypes == {torch.float32}


@pytest.mark.parametrize("within_autocast", [False, True])
def test_a_swap_of_the_adapter_takes_effect_in_the_next_pass(tiny, within_autocast):
    """Autocast keeps a cast weight until its outermost context ends."""
    _, lora, flow = adapted(tiny, "5b", "bfloat16")
    others = other_weights(lora, seed=1)
    autocast = partial(torch.autocast, "cpu", enabled=within_autocast)
    with autocast(), lora.replaced_by(others), torch.enable_grad():
        alone = velocity(flow)
    with autocast():
        own = velocity(flow)
        with lora.replaced_by(others), torch.enable_grad():
            swapped = velocity(flow)
        assert torch.equal(velocity(flow), own)
    assert torch.equal(swapped, alone)
    assert error(swapped, own) > 0.05


def test_in_bfloat16_a_saved_adapter_computes_what_it_did_in_training(tiny, tmp_path):
    _, lora, flow = adapted(tiny, "5b", "bfloat16")
    lora.save(tmp_path)
    family, task, params = tiny.load("5b", "bfloat16")
    load_adapter(family, tmp_path)
    assert torch.equal(velocity(flow_of(family, task, params)), velocity(flow))


@pytest.mark.parametrize(
    ("name", "dtype", "allowed"),
    [("5b", "auto", True), ("5b", "float32", False), ("cosmos", "auto", False)],
)
def test_a_gpu_may_use_tf32_unless_full_precision_is_needed(tiny, name, dtype, allowed):
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = not allowed
    try:
        load_family(tiny.model(name), torch.device("cuda"), dtype)  # it stays on the CPU
        assert matmul.allow_tf32 == allowed
    finally:
        matmul.allow_tf32 = False


@pytest.mark.thorough
def test_compiled_blocks_give_the_same_gradient_and_do_not_compile_again(tiny, data, compiler):
    def passes(family, lora, task, seed):
        model = tiny.model("a14b")
        flow = flow_of(family, task, model.params(task, model.defaults))
        with lora.replaced_by(other_weights(lora, seed)):
            old = velocity(flow)
            low_noise = flow.velocity(old, 3)  # the second expert
        with lora.disabled():
            reference = velocity(flow)
        return old, low_noise, reference, gradient(flow, lora)

    plain, plain_lora, _ = adapted(tiny, "a14b")
    family, lora, _ = adapted(tiny, "a14b", loading=LoadingSettings(compile=True))
    for transformer in family.transformers.values():
        transformer.enable_gradient_checkpointing()
    graphs = []
    for seed, task in enumerate(load_tasks(data), 1):  # three instructions, and two lengths
        wanted = passes(plain, plain_lora, task, seed)
        torch.testing.assert_close(passes(family, lora, task, seed), wanted)
        graphs.append(compiler.frame_count)
        for weight in (*lora.weights.values(), *plain_lora.weights.values()):
            weight.detach().mul_(1.1)  # as an optimiser does
    assert graphs == [3, 3, 3]  # with an adapter, without one, and with gradients


@pytest.mark.slow
def test_a_compiled_run_makes_the_same_update_and_may_resume_uncompiled(
    train, run, tmp_path, compiler
):
    flags = [*BRIEF, "--train.objective", "nft", "--rollout.batch-size", 1]
    fast = ["--model.compile", "true", "--model.attention-backend", "_native_flash"]
    plain = Run(tmp_path / "plain")
    assert train(*flags, out=plain.path).status == train(*flags, *fast).status == 0
    assert compiler.frame_count == 3
    assert run.steps[0]["train/grad_norm"] > 0
    torch.testing.assert_close(run.adapter(), plain.adapter(), atol=1e-4, rtol=0)
    assert train(*flags, "--train.rounds", 2).status == 0


@pytest.mark.slow
def test_generated_kernels_round_alike_with_and_without_gradients(tiny):
    """With the compiler's defaults, they differ by 0.005 in one block: half the tolerance."""
    _, plain_lora, plain_flow = adapted(tiny, "5b", "bfloat16")
    family, lora, flow = adapted(tiny, "5b", "bfloat16", LoadingSettings(compile=True))
    family.pipeline.transformer.enable_gradient_checkpointing()
    with torch.no_grad():
        sampled = velocity(flow)
    assert error(velocity(flow), sampled) < 1e-3
    assert error(gradient(flow, lora), gradient(plain_flow, plain_lora)) < 1e-3


def test_the_attention_back_end_is_the_one_that_runs(tiny, monkeypatch):
    attention, others_allowed = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(*arguments, **options):
        others_allowed.add(torch.backends.cuda.math_sdp_enabled())
        return attention(*arguments, **options)

    _, _, flow = adapted(tiny, "5b", loading=LoadingSettings(attention_backend="_native_flash"))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    velocity(flow)
    assert others_allowed == {False}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model.attention-backend flash", "flash-attn"),
        ("--model.attention-backend _native_cudnn", "cannot train this model on cpu"),
        ("--model.attention-backend flsh", "'flash'"),
        ("--model.attention-backend sage", "no backward pass"),
        ("--model.float8-weights true --model.shard true", "cannot be combined with sharding"),
        ("--model.float8-weights true --model.compile true", "Leave one of them out"),
    ],
)
def test_what_cannot_train_is_refused_before_weights_load(train, no_weights, flags, words):
    result = train(*flags.split())
    assert (result.status, words in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--attention-backend sage", "sageattention"), ("--compile true --offload all", "Leave one")],
)
def test_what_cannot_generate_is_refused_before_weights_load(
    cli, tiny_wan, data, tmp_path, no_weights, flags, words
):
    places = ["--model", tiny_wan(), "--data", data, "--out", tmp_path / "videos"]
    result = cli("generate", *places, *flags.split())
    assert (result.status, words in result.err) == (2, True), result.err


def test_a_back_end_that_takes_no_mask_is_refused_for_ltx(tiny):
    with pytest.raises(InputError, match="attn_mask"):
        load_family(
            tiny.model("ltx"), CPU, loading=LoadingSettings(attention_backend="_native_flash")
        )


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["5b", "ltx", "cosmos", "minimax"])
def test_8_bit_storage_keeps_the_adapter_in_float32_and_its_gradient_near(tiny, name):
    _, plain_lora, plain_flow = adapted(tiny, name, "bfloat16")
    family, lora, flow = adapted(tiny, name, "bfloat16", LoadingSettings(float8_weights=True))
    transformer = family.pipeline.transformer
    transformer.enable_gradient_checkpointing()
    assert 0 < error(gradient(flow, lora), gradient(plain_flow, plain_lora)) < 0.3
    assert {weight.dtype for weight in lora.weights.values()} == {torch.float32}
    stored = {w.dtype for key, w in transformer.named_parameters() if "base_layer" in key}
    assert stored == {torch.float8_e4m3fn}


@pytest.mark.thorough
def test_8_bit_storage_marks_its_videos_and_may_not_change(cli, train, run, tiny_wan, tmp_path):
    assert train(*BRIEF, "--model.float8-weights", "true").status == 0
    [video] = run.path.glob("eval/round-0001/test/videos/*/video.mp4")
    meta = json.loads(video.with_name("meta.json").read_text())
    assert (meta["float8_weights"], meta["quantised_attention"]) == (True, None)
    assert "8-bit weights" in (run.path / "report.html").read_text()
    assert "model.float8_weights was True" in train(*BRIEF).err

    out = tmp_path / "videos"
    generate = ["generate", "--model", tiny_wan(), "--lora", run.checkpoint()]
    generate += ["--data", tmp_path / "test", "--out", out]
    assert "8-bit weights" in cli(*generate, "--float8-weights", "true", "--offload", "all").err
    assert (out / video.parent.name / "video.mp4").read_bytes() == video.read_bytes()
    assert "made with float8_weights" in cli(*generate).err
    quantised = cli(*generate, "--float8-weights", "true", "--attention-backend", "sage").err
    assert "made with quantised_attention" in quantised
    assert "8-bit attention" in quantised
    assert cli(*generate, "--float8-weights", "true", "--attention-backend", "native").status == 0


@pytest.mark.thorough
def test_a_rehearsal_counts_8_bit_storage_and_needs_no_compiler_or_back_end(
    train, tiny_wan, compiler
):
    def rehearse(*flags):
        result = train("--data.level", "L1", *BRIEF, *flags, "--dry-run", "--json").json
        assert result["rehearsal"], result["notes"]
        return result["rehearsal"]

    plain = rehearse()
    assert rehearse("--model.compile", "true", "--model.attention-backend", "flash") == plain
    assert compiler.frame_count == 0

    small = rehearse("--model.float8-weights", "true", "--gpu-memory", 1e-6)
    block = Wan.load(str(tiny_wan()), torch.float32, PLAIN).pipeline.transformer.blocks[0]
    layers = [module for module in block.modules() if isinstance(module, torch.nn.Linear)]
    saved = sum(weight.numel() for layer in layers for weight in layer.parameters())
    before, after = (each["peak_gb_by_phase"]["decoding"] * 1e9 for each in (plain, small))
    assert before - after == pytest.approx(saved)
    assert small["pflop"] == plain["pflop"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)])
def test_a_tensor_gives_the_same_bytes_as_an_array(dtype, axes):
    halves = (torch.arange(-8, 520) / 510).to(dtype).reshape(4, 4, 11, 3)
    before = halves.clone()
    wanted = np.rint(halves.float().numpy().clip(0, 1) * 255)
    assert (Clip.of(halves.permute(axes), 8).pixels == wanted).all()
    assert torch.equal(halves, before)


@pytest.mark.parametrize(
    ("value", "cause"), [(-1, "from 0 to 1"), (255, "from 0 to 1"), (float("nan"), "not finite")]
)
def test_a_tensor_outside_the_unit_range_is_refused(value, cause):
    video = torch.zeros(2, 4, 4, 3)
    video[1, 2, 3, 0] = value
    with pytest.raises(InputError, match=cause):
        Clip.of(video, 8)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*MODELS[2:], *USERS_FAMILIES])
def test_a_video_leaves_the_accelerator_as_bytes(tiny, name):
    copied = []

    class Watched(FakeAccelerator):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if (kwargs or {}).get("device") == CPU and op is aten._to_copy.default:
                copied.append((args[0].numel(), args[0].dtype))
            return super().__torch_dispatch__(op, types, args, kwargs)

    family, task, params = tiny.load(name, "bfloat16", steps=2)
    with Watched():
        family.pipeline.to(DEVICE)
        flow = flow_of(family, task, params)
        flow.decode(torch.empty(1, *flow.latent_mask.shape, device=DEVICE))
        family.generate(task, params, seed=0)
    assert [dtype for size, dtype in copied if size == 3 * params.pixels] == [torch.uint8] * 2
