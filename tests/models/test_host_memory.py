"""A model that does not fit is refused from its files' headers, before any weights are read."""

import json
import os
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from huggingface_hub import constants

from labinstruct import InputError
from labinstruct.models import LoadingSettings
from labinstruct.models.families.wan import Wan
from labinstruct.models.host_memory import require_room
from labinstruct.models.registry import Model
from tests.support.data import write_json
from tests.support.hub import serve_hub
from tests.support.real_size import write_configuration

# The components of Wan 2.2 A14B: the file's name, the parameters, their dtype and its size.
A14B = {
    "transformer": ("diffusion_pytorch_model", 14_300_000_000, "F32", 4),
    "transformer_2": ("diffusion_pytorch_model", 14_300_000_000, "F32", 4),
    "text_encoder": ("model", 5_700_000_000, "BF16", 2),
}
SHARDS = 2
ON_THE_CPU = LoadingSettings(device="cpu")


def write_a14b(folder):
    """Each shard has only its header. Return the folder, and the size that each should have."""
    write_configuration(folder, "wan2.2-i2v-a14b")
    sizes = {}
    for part, (stem, parameters, dtype, itemsize) in A14B.items():
        shards = {f"weight_{n}": f"{stem}-{n}.safetensors" for n in range(SHARDS)}
        index = {"metadata": {"total_size": parameters * itemsize}, "weight_map": shards}
        write_json(folder / part / f"{stem}.safetensors.index.json", index)
        count = parameters // SHARDS
        for tensor, name in shards.items():
            entry = {"dtype": dtype, "shape": [count], "data_offsets": [0, count * itemsize]}
            header = json.dumps({tensor: entry}).encode()
            (file := folder / part / name).write_bytes(len(header).to_bytes(8, "little") + header)
            sizes[file] = file.stat().st_size + count * itemsize
    return folder, sizes


@pytest.fixture
def in_a_folder(tmp_path):
    folder, sizes = write_a14b(tmp_path / "a14b")
    for file, size in sizes.items():
        os.truncate(file, size)  # a sparse file takes no room
    yield str(folder)
    shutil.rmtree(folder)


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    folder, _ = write_a14b(tmp_path / "a14b")
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}
    with serve_hub({"a" * 40: files}, "lab/a14b") as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield "lab/a14b"
    assert not list((tmp_path / "hub").rglob("*.safetensors"))


@pytest.fixture(params=["in_a_folder", "on_the_hub"])
def a14b(request, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=4e9))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    return Model.find(request.getfixturevalue(request.param))


@pytest.mark.parametrize(
    ("dtype", "offload", "gigabytes"),
    [
        ("bfloat16", "none", 65),  # one copy of both experts, and eight processes
        ("bfloat16", "all", 122),  # and the copy that all processes share
        ("float32", "none", 31),  # only the text encoder is converted
    ],
)
def test_eight_processes_need_one_copy_of_what_is_converted(a14b, dtype, offload, gigabytes):
    with pytest.raises(InputError, match=rf"8 process\(es\) needs at least {gigabytes} GB"):
        require_room(a14b, dtype, LoadingSettings(device="cpu", offload=offload))


def test_both_experts_count_against_a_cpu(a14b, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"28\.6 billion parameters"):
        require_room(a14b, "auto", LoadingSettings())


def test_a_run_is_refused_before_its_judge_is_asked(train, server, in_a_folder, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=4e9))
    flags = ["--model.path", in_a_folder, "--model.dtype", "bfloat16", "--device", "cpu"]
    result = train(*flags, "--rollout.guidance", 1, "--eval.guidance", 1)
    assert (result.status, server.requests) == (2, [])
    assert "needs at least 58 GB of host memory" in result.err


def test_a_file_that_is_cut_off_is_named(tmp_path):
    folder, _ = write_a14b(tmp_path / "a14b")
    with pytest.raises(InputError, match=r"cannot be loaded: \w+/\w+-\d\.safetensors"):
        require_room(Model.find(str(folder)), "auto", ON_THE_CPU)


def test_generating_loads_the_model_once(cli, tiny_wan, data, tmp_path, monkeypatch):
    load, devices = Wan.load, []

    def noting(*arguments):
        family = load(*arguments)
        devices.append(family.pipeline.transformer.device.type)
        return family

    monkeypatch.setattr(Wan, "load", staticmethod(noting))
    places = ["--model", tiny_wan(), "--data", data, "--out", tmp_path / "videos"]
    assert (cli("generate", *places, "--level", "L1").status, devices) == (0, ["cpu"])
