"""An adapter from another trainer has the effect that it had there, or is refused."""

import json
from types import SimpleNamespace

import pytest
import torch
from diffusers import WanImageToVideoPipeline
from safetensors.torch import save_file

from labinstruct import InputError
from labinstruct.data.contamination import mark, reasons_in
from labinstruct.files import digest
from labinstruct.models.adapter_files import WEIGHTS, adapter_fingerprint, rank_and_alpha
from labinstruct.models.lora import Lora
from labinstruct.models.saved_lora import load_adapter
from tests.support.data import write_json
from tests.support.pipelines import transformer

RANK, ALPHA = 4, 16
PROJECTIONS = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
VENDOR_NAMES = {
    f"blocks.0.{ours}.{layer}": f"blocks.0.{theirs}.{letter}"
    for ours, theirs in (("attn1", "self_attn"), ("attn2", "cross_attn"))
    for letter, layer in PROJECTIONS.items()
} | {"blocks.0.ffn.net.0.proj": "blocks.0.ffn.0", "blocks.0.ffn.net.2": "blocks.0.ffn.2"}
CONFIG = {"r": RANK, "lora_alpha": ALPHA, "target_modules": ["q", "k"], "peft_type": "LORA"}
HEADER = {"r": RANK, "lora_alpha": ALPHA, "target_modules": [*VENDOR_NAMES]}


def family(experts=("transformer",)):
    transformers = {}
    for name in experts:
        torch.manual_seed(0)
        transformers[name] = transformer()
    return SimpleNamespace(transformers=transformers, pipeline=WanImageToVideoPipeline)


@pytest.fixture(scope="module")
def matrices():
    shapes = {name: transformer().get_submodule(name).weight.shape for name in VENDOR_NAMES}
    return {name: (torch.randn(RANK, i), torch.randn(o, RANK)) for name, (o, i) in shapes.items()}


@pytest.fixture
def save(matrices, tmp_path):
    def write(form="transformer.{ours}", name=WEIGHTS, parts="lora_A lora_B", **extras):
        tensors = {}
        for ours, pair in matrices.items():
            theirs = VENDOR_NAMES[ours]
            layer = form.format(ours=ours, theirs=theirs, flat=theirs.replace(".", "_"))
            tensors |= {f"{layer}.{p}.weight": m for p, m in zip(parts.split(), pair, strict=False)}
            if "alphas" in extras:
                tensors[f"{layer}.alpha"] = torch.tensor(float(extras["alphas"]))
        (file := tmp_path / "lora" / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, file, extras.get("header"))
        if "config" in extras:
            write_json(file.with_name("adapter_config.json"), extras["config"])
        return file

    return write


def header(**changes):
    return {"lora_adapter_metadata": json.dumps(HEADER | changes)}


def assert_scale(model, matrices, scale):
    for name, (down, up) in matrices.items():
        change = model.get_submodule(name).get_delta_weight("default")
        torch.testing.assert_close(change, scale * up @ down)


KOHYA = {"parts": "lora_down lora_up", "alphas": ALPHA, "name": "style.safetensors"}
FORMS = {
    "no alpha": ({}, 1),
    "alpha in the header": ({"header": header()}, 4),
    "alpha as a note in the header": ({"header": {"alpha": "16"}}, 4),
    "alpha in adapter_config.json": ({"config": CONFIG}, 4),
    "alpha in both": ({"config": CONFIG, "header": header()}, 4),
    "peft": (
        {"form": "base_model.model.{ours}", "name": "adapter_model.safetensors", "config": CONFIG},
        4,
    ),
    "save_lora_adapter": ({"form": "{ours}", "header": header()}, 4),
    "older diffusers": ({"parts": "lora.down lora.up"}, 1),
    "ComfyUI": ({"form": "diffusion_model.{theirs}", "name": "my lora.safetensors"}, 1),
    "ComfyUI with a config": ({"form": "diffusion_model.{theirs}", "config": CONFIG}, 4),
    "ComfyUI with alphas": ({"form": "diffusion_model.{theirs}", **KOHYA}, 4),
    "diffusers' names with alphas": ({"alphas": ALPHA}, 4),
    "DiffSynth": ({"form": "{theirs}", "parts": "lora_A.default lora_B.default"}, 1),
    "kohya": ({"form": "lora_unet_{flat}", **KOHYA}, 4),
    "kohya with a config": ({"form": "lora_unet_{flat}", "config": CONFIG, **KOHYA}, 4),
}


@pytest.mark.parametrize(("how", "scale"), FORMS.values(), ids=FORMS)
def test_generation_and_training_apply_the_scale_that_was_meant(save, matrices, how, scale):
    file = save(**how)
    assert adapter_fingerprint(file) == adapter_fingerprint(file.parent)
    load_adapter(generating := family(), file)
    assert_scale(generating.transformers["transformer"], matrices, scale)
    Lora(training := family(), *rank_and_alpha(file), 0, [*VENDOR_NAMES]).start_from(file)
    assert_scale(training.transformers["transformer"], matrices, scale)


def test_rslora_generates_but_does_not_start_a_run(save, matrices):
    file = save(config=CONFIG | {"use_rslora": True})
    load_adapter(model := family(), file)
    assert_scale(model.transformers["transformer"], matrices, ALPHA / RANK**0.5)
    with pytest.raises(InputError, match="rsLoRA"):
        rank_and_alpha(file)


def test_each_expert_gets_its_own_file(save, matrices):
    folder = save(name="high.safetensors", config=CONFIG).parent
    save(name="transformer_2/low.safetensors")
    load_adapter(model := family(["transformer", "transformer_2"]), folder)
    assert_scale(model.transformers["transformer"], matrices, 4)
    assert_scale(model.transformers["transformer_2"], matrices, 1)
    with pytest.raises(InputError, match="one alpha"):
        rank_and_alpha(folder)


def test_each_expert_may_have_a_folder_of_peft(save, matrices):
    for expert, alpha in {"transformer": ALPHA, "transformer_2": 2 * RANK}.items():
        name = f"{expert}/adapter_model.safetensors"
        file = save("base_model.model.{ours}", name, config=CONFIG | {"lora_alpha": alpha})
    load_adapter(model := family(["transformer", "transformer_2"]), file.parents[1])
    assert_scale(model.transformers["transformer"], matrices, 4)
    assert_scale(model.transformers["transformer_2"], matrices, 2)


def test_the_fingerprint_covers_what_decides_the_effect(save):
    ways = [
        {},
        {"header": header()},
        {"header": header(lora_alpha=8)},
        {"header": header(lora_alpha=8, use_rslora=True)},
        {"header": header(alpha_pattern={"to_q": 1})},
        {"form": "lora_unet_{flat}", **KOHYA},
        {"form": "lora_unet_{flat}", **KOHYA, "alphas": 8},
        {"config": CONFIG},
        {"config": CONFIG | {"lora_alpha": 8}},
        {"config": CONFIG | {"use_rslora": True}},
    ]
    assert len({adapter_fingerprint(save(**how)) for how in ways}) == len(ways)


def test_the_fingerprint_of_a_file_without_a_header_is_the_one_that_results_store(save):
    content = (file := save()).read_bytes()
    data = content[8 + int.from_bytes(content[:8], "little") :]
    assert adapter_fingerprint(file) == digest(digest(data, "None"))


def test_the_fingerprint_of_a_file_with_other_names_is_the_one_that_results_store(tmp_path):
    """numpy has no bfloat16, and the file's order is by dtype and not by name."""
    tensors = {
        "lora_unet_a.lora_down.weight": torch.ones(2, 3, dtype=torch.bfloat16),
        "lora_unet_b.alpha": torch.tensor(4.0),
    }
    save_file(tensors, file := tmp_path / "style.safetensors")
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    tables = json.dumps([json.loads(content[8:start]), {}], sort_keys=True)
    assert adapter_fingerprint(file) == digest(digest(content[start:], tables))


def test_the_fingerprint_of_a_checkpoint_is_the_one_that_results_store(tmp_path):
    Lora(family(), RANK, 12.0, 0, ["to_q"]).save(tmp_path)
    content = (tmp_path / WEIGHTS).read_bytes()
    data = content[8 + int.from_bytes(content[:8], "little") :]
    assert adapter_fingerprint(tmp_path) == digest(digest(data, "12.0"))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"config": CONFIG, "header": header(lora_alpha=8)}, "lora_alpha is 16 in"),
        ({"config": CONFIG | {"lora_alpha": "high"}}, "adapter_config.json: lora_alpha"),
        ({"config": CONFIG | {"r": 8}}, "not an adapter for this model"),
        ({"form": "unet.{ours}"}, "no such names"),
        ({"form": "lora_unet_double_{flat}", **KOHYA}, "not an adapter for this model"),
        ({"parts": "lora_A"}, "it lacks"),
        ({"form": "diffusion_model.{theirs}", "parts": "lora_A lokr_w1"}, "of an unknown kind"),
        ({"name": "adapter_model.bin"}, "not a .safetensors file"),
    ],
)
def test_what_cannot_be_applied_as_meant_is_refused(save, how, message):
    file = save(**how)
    with pytest.raises(InputError, match=message):
        adapter_fingerprint(file)
        load_adapter(family(), file)


def test_a_folder_with_two_adapters_is_refused(save):
    save(name="a.safetensors")
    with pytest.raises(InputError, match="several adapters"):
        adapter_fingerprint(save(name="b.safetensors").parent)


def test_naming_the_file_does_not_hide_that_its_run_was_contaminated(save):
    mark((file := save()).parent, ["a leak"])
    assert reasons_in(file) == ["a leak"]


@pytest.mark.thorough
def test_a_single_file_generates_and_starts_a_run(cli, train, run, save, tiny_wan, data, tmp_path):
    def video(name, *flags):
        places = ["--data", data, "--out", tmp_path / name, "--level", "L1"]
        assert cli("generate", "--model", tiny_wan(), *places, *flags).status == 0
        return (tmp_path / name / "t1_L1" / "video.mp4").read_bytes()

    file = save(form="lora_unet_{flat}", **KOHYA)
    assert video("base") != video("kohya", "--lora", file)
    assert "lora.alpha = 4" in train("--lora.init", file).err
    assert train("--lora.init", file, "--lora.rank", RANK, "--lora.alpha", RANK).status == 0
