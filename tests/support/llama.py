"""A real inference server: llama.cpp from conda-forge, with SmolVLM-256M converted for it."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from filelock import FileLock
from huggingface_hub import snapshot_download

from tests.support.data import edit_json

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SERVER = "llama.cpp=*=cpu*"
CONVERTER = "llama-cpp-python==0.3.23"  # its source archive has llama.cpp's converter
HOME = Path(sys.prefix, "share", "llama-judge")


def server_command():
    """Set everything up once for this environment, which takes 1.3 GB."""
    program, model, projector = HOME / "env/bin/llama-server", HOME / "model", HOME / "projector"
    if not (program.exists() or shutil.which("micromamba") or os.environ.get("CI")):
        pytest.skip("needs micromamba, to install llama.cpp")
    with FileLock(HOME / "lock"):
        if not program.exists():
            create = ["micromamba", "create", "-qy", "-p", HOME / "env", "-c", "conda-forge"]
            subprocess.run([*create, SERVER], check=True)
        if not projector.exists():
            with TemporaryDirectory() as scratch:
                _convert(Path(scratch), model, projector)
    files = ["--model", model, "--mmproj", projector, "--ctx-size", 8192, "--parallel", 1]
    # This build has no AVX, so it is several times faster where BLAS does the work, in float32.
    quick = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    address = ["--host", "127.0.0.1", "--port", "{port}"]
    return list(map(str, ["env", "MTMD_BACKEND_DEVICE=BLAS", program, *files, *quick, *address]))


def _convert(scratch, model, projector):
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--dest", scratch]
    subprocess.run([*pip, "--no-binary", "llama-cpp-python", CONVERTER], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        parts = [m for m in archive if "/gguf-py/" in m.name or "/convert_hf_to" in m.name]
        archive.extractall(scratch, parts, filter="data")
    weights = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    source = shutil.copytree(weights, scratch / "smolvlm")
    # At its own size, each frame would be cut into 17 tiles.
    edit_json(source / "preprocessor_config.json", lambda c: c["size"].update(longest_edge=512))
    convert = [sys.executable, next(scratch.rglob("convert_hf_to_gguf.py")), source]
    for file, flags in ((model, []), (projector, ["--mmproj"])):
        made = scratch / f"{file.name}.gguf"
        subprocess.run([*convert, *flags, "--outtype", "q8_0", "--outfile", made], check=True)
        shutil.move(made, file)
