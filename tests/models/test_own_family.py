"""A user's own family by import path, a built-in family that is broken, and LoRA targets."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import WanImageToVideoPipeline

import labinstruct
import labinstruct.models
from labinstruct import InputError
from labinstruct.models.lora import Lora
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.models.registry import Model
from labinstruct.runs.folder import RunFolder
from labinstruct.video.clip import Clip
from tests.support.data import write_json
from tests.support.families import EXAMPLE, MODELS
from tests.support.made_up_runs import RECIPE

SOURCE = Path(EXAMPLE.rpartition(":")[0]).read_text()


@pytest.fixture
def generate(cli, data, tmp_path):
    def run(model, *flags):
        places = ["--model", model, "--data", data, "--out", tmp_path / "videos"]
        return cli("generate", *places, "--level", "L1", "--steps", 1, *flags)

    return run


@pytest.fixture
def without_weights(tiny, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny.folder("hunyuan"), tmp_path / "model", ignore=ignore)


def edited_example(folder, old="", new=""):
    assert old in SOURCE
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(SOURCE.replace(old, new))
    return f"{folder / 'mine.py'}:HunyuanVideo15"


def meta_of(tmp_path):
    return json.loads((tmp_path / "videos/t1_L1/meta.json").read_text())


def test_the_example_imports_only_public_names():
    public = {module.__name__: module.__all__ for module in (labinstruct, labinstruct.models)}
    imports = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.ImportFrom)]
    ours = [(i.module, n.name) for i in imports if "labinstruct" in i.module for n in i.names]
    assert ours and all(name in public[module] for module, name in ours)


def test_the_public_types_and_old_model_cards_need_no_torch():
    script = (
        "import sys; from labinstruct.models import *; import labinstruct.models.registry; "
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_videos_record_the_family_and_are_kept_until_its_code_changes(generate, tiny, tmp_path):
    model = tiny.folder("hunyuan")
    assert generate(model, "--family", edited_example(tmp_path / "a")).status == 0
    assert meta_of(tmp_path)["family"] == "mine.py:HunyuanVideo15"

    moved = edited_example(tmp_path / "b", "# 4 and 12 seconds", "# another comment")
    assert generate(model, "--family", moved).status == 0
    changed = edited_example(tmp_path / "c", "manual_seed(seed)", "manual_seed(seed + 1)")
    result = generate(model, "--family", changed)
    assert (result.status, "made with family_code" in result.err) == (2, True)


def test_naming_a_built_in_family_changes_nothing(generate, tiny, tmp_path):
    assert generate(tiny.folder("5b"), "--family", "Wan").status == 0
    assert (meta_of(tmp_path)["family"], meta_of(tmp_path)["family_code"]) == (None, None)
    assert (tiny.model("5b").family, tiny.model("5b").family_code) == ("wan", "")
    assert "belongs to the family wan" in generate(tiny.folder("5b"), "--family", "ltx").err


def test_a_family_is_found_in_an_installed_module(tiny, tmp_path, monkeypatch):
    (tmp_path / "lab_families.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    model = Model.find(str(tiny.folder("hunyuan")), family="lab_families:HunyuanVideo15")
    assert model.family == "lab_families:HunyuanVideo15"
    assert model.family_code == tiny.model("hunyuan").family_code != ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "set model.family (--family) to your own"),
        (["--family", "hunyuan"], "'hunyuan', but there is no such family"),
        (["--family", "absent.py:Name"], "there is no file absent.py"),
        (["--family", "absent.module:Name"], "importing absent.module failed"),
        (["--family", EXAMPLE + "0"], "defines no HunyuanVideo150"),
        (["--family", "json:loads"], "is not a class"),
    ],
)
def test_a_wrong_family_is_named_before_weights_load(generate, without_weights, flags, message):
    result = generate(without_weights, *flags)
    assert (result.status, message in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def encode(", "def encodes(", "lacks encode"),
        ("lora_targets =", "targets =", "lacks lora_targets"),
        ("@classmethod\n    def spec", "def spec", "its spec is not a class method"),
        ("return ModelSpec(", "return dict(", "must return a ModelSpec"),
        ("steps=50,", "", "defaults lacks steps"),
    ],
)
def test_a_faulty_member_is_named_before_weights_load(
    generate, without_weights, tmp_path, old, new, message
):
    result = generate(without_weights, "--family", edited_example(tmp_path, old, new))
    assert (result.status, message in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.transformers =", "self.networks =", "lacks transformers"),
        ('{"transformer": pipe', '{"dit": pipe', "has the keys ['dit']"),
        ('Block",)', 'Block")', "block_classes is 'Hunyuan"),
    ],
)
def test_a_faulty_attribute_is_named_once_the_family_has_loaded(
    generate, tiny, tmp_path, old, new, message
):
    result = generate(tiny.folder("hunyuan"), "--family", edited_example(tmp_path, old, new))
    assert (result.status, message in result.err) == (2, True), result.err


def test_inheriting_from_the_protocol_does_not_hide_a_missing_method(without_weights, tmp_path):
    (tmp_path / "a.py").write_text("from labinstruct.models import Family\nclass A(Family): pass")
    with pytest.raises(InputError, match="lacks lora_targets, block_classes, spec, load"):
        Model.find(str(without_weights), family=f"{tmp_path / 'a.py'}:A")


def test_a_family_need_not_have_a_snippet_but_a_faulty_one_is_named(without_weights, tmp_path):
    def usage(old, new):
        model = Model.find(str(without_weights), family=edited_example(tmp_path, old, new))
        return model.usage(model.defaults)

    assert usage("usage=USAGE,", "") is None
    with pytest.raises(InputError, match="stepz"):
        usage("settings.steps", "settings.stepz")


def test_a_dry_run_rehearses_a_users_family(train, without_weights):
    result = train("--model.path", without_weights, "--model.family", EXAMPLE, "--dry-run")
    assert result.status == 0, result.err
    assert "FLOP" in result.out


def test_a_family_that_cannot_be_imported_breaks_no_other(generate, tiny, monkeypatch):
    ltx, wan = tiny.folder("ltx"), tiny.folder("5b")
    monkeypatch.delitem(sys.modules, "labinstruct.models.families.ltx", raising=False)
    monkeypatch.setitem(sys.modules, "diffusers.pipelines.ltx2.utils", None)
    result = generate(ltx)
    assert (result.status, "family ltx cannot be imported" in result.err) == (2, True)
    assert generate(wan).status == 0


@pytest.mark.parametrize("name", MODELS)
def test_a_run_that_recorded_no_snippet_gets_its_familys(tiny, name, tmp_path):
    family, _, _ = tiny.load(name)
    Lora(family, rank=2, alpha=2, seed=0).save(tmp_path)
    model = tiny.model(name)
    recipe = RECIPE | {"model": {"path": model.name}, "eval": model.defaults.model_dump()}
    write_json(tmp_path / "run.json", {"format": 1, "id": "a", "recipe": recipe, "inputs": {}})
    record = RunFolder(tmp_path).record(for_card_of=tmp_path)
    assert (record.family, record.usage) == (model.family, model.usage(model.defaults))


@pytest.mark.parametrize("name", ["a14b", "2.1"])
def test_an_adapter_on_chosen_layers_loads_in_diffusers_and_in_eval(tiny, name, tmp_path):
    family, task, params = tiny.load(name)
    base = family.generate(task, params, seed=0).pixels
    targets = ["attn2.to_k", r"blocks\.0\.ffn\.net\.2", "proj_out"]
    lora = Lora(family, rank=2, alpha=6, seed=0, targets=targets)
    blocks = range(len(family.pipeline.transformer.blocks))
    layers = {key.split(".", 1)[1].rsplit(".lora_")[0] for key in lora.weights}
    assert layers == {*(f"blocks.{n}.attn2.to_k" for n in blocks), "blocks.0.ffn.net.2", "proj_out"}

    torch.manual_seed(0)
    for weight in lora.weights.values():
        torch.nn.init.normal_(weight, std=0.3)
    lora.save(tmp_path)
    trained = family.generate(task, params, seed=0).pixels
    assert (trained != base).any()

    model = tiny.model(name)
    generator = PipelineGenerator.open(model, model.defaults, tmp_path)
    assert (generator.generate(task, seed=0).pixels == trained).all()
    snippet = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        exec(model.usage(model.defaults), snippet)
    assert isinstance(snippet["pipeline"], WanImageToVideoPipeline)
    frames = snippet["generate"](params.fit(task.photo()), task.instruction, params.frames, 0)
    assert (Clip.of(frames, params.fps).pixels == trained).all()


@pytest.mark.parametrize("targets", [[], ["to_z"], ["to_q", "q"], ["attn1"], ["to_(q"]], ids=str)
def test_a_target_that_matches_nothing_is_refused_with_layers_that_exist(tiny, targets):
    family, _, _ = tiny.load("5b")
    with pytest.raises(InputError, match=r"lora\.target_modules.*blocks\.0\.attn1\.to_q"):
        Lora(family, rank=2, alpha=2, seed=0, targets=targets)
