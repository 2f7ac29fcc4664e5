"""What W&B gets, read back from its offline files."""

import json
import os
import subprocess
import sys

import pytest
from wandb.proto.wandb_internal_pb2 import Record

pytestmark = pytest.mark.thorough

HEADER, BLOCK = 7, 32768


def records(file):
    """A .wandb file is a LevelDB log of protobuf records."""
    content, at, record = file.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if (room := -at % BLOCK) < HEADER:
            at += room
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + HEADER : at + HEADER + size]
        at += HEADER + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(record)
            record = b""


def logged_rows(file):
    for items in filter(None, (record.history.item for record in records(file))):
        yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def test_without_a_login_wandb_is_offline_and_gets_every_row(recipe, run, tmp_path):
    key = "sk-test-0123456789"
    environment = {name: value for name, value in os.environ.items() if "WANDB" not in name}
    environment |= {
        "HOME": str(tmp_path),
        "XDG_CONFIG_HOME": str(tmp_path),
        "XDG_DATA_HOME": str(tmp_path),
        "NETRC": str(tmp_path / "netrc"),
        "OPENAI_API_KEY": key,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:9",  # so that a fault here could reach nobody
    }
    command = ["-m", "labinstruct", "train", recipe, "--out", run.path, "--wandb.mode", "auto"]
    result = subprocess.run(
        [sys.executable, *command, "--json", "--wandb.group", "sweep", "--wandb.tags", "a, b"],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["coverage"]["judged"] == 2
    assert f"W&B is offline. To upload: wandb sync {run.path}/wandb/offline-run-*" in result.stderr

    [file] = run.path.glob("wandb/offline-run-*/*.wandb")
    described = next(record.run for record in records(file) if record.HasField("run"))
    assert (described.run_group, list(described.tags)) == ("sweep", ["a", "b"])
    for ours, theirs in zip(run.rows, logged_rows(file), strict=True):
        assert theirs.items() >= ours.items()

    tables = [json.loads(p.read_text()) for p in file.parent.glob("files/media/table/*.json")]
    rows = [dict(zip(t["columns"], row, strict=True)) for t in tables for row in t["data"]]
    assert sorted(row["round"] for row in rows if "step" not in row) == [0, 0, 1, 1]
    stored = (json.loads(p.read_text())["groups"] for p in run.path.rglob("rewards.json"))
    used = [(v["reward"], v["advantage"]) for step in stored for g in step for v in g["videos"]]
    assert sorted((row["reward"], row["advantage"]) for row in rows if "step" in row) == sorted(
        used
    )
    counts = [row.get("train/reward_histogram.values") for row in logged_rows(file)]
    assert list(map(sum, filter(None, counts))) == [8, 8]
    assert all(row["video"] for row in rows)
    assert all((row["overall"] < 100) == ("met?" in row["failed_questions"]) for row in rows)
    staged = list(tmp_path.rglob("artifacts/staging/*"))
    assert staged and all(run.path in file.parents for file in staged)
    assert not any(key.encode() in p.read_bytes() for p in run.path.rglob("*") if p.is_file())
