"""A judge's server that a command starts, and a check that a job leaves no process behind."""

import json
import shlex
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.processes import command_lines

PROGRAM = Path(__file__).with_name("judge_program.py")


def write_program(file, body):
    file.write_text(f"#!/usr/bin/env bash\n{body}\n")
    file.chmod(0o755)


def serve_through_program(folder, server, monkeypatch):
    """A program in vLLM's place, behind which `server` answers."""
    folder.mkdir()
    (folder / "target").write_text(server.url)
    command = [sys.executable, str(PROGRAM), str(folder)]
    write_program(folder / "vllm", f'exec {shlex.join(command)} "$@"')
    monkeypatch.setenv("VLLM", str(folder / "vllm"))

    def starts():
        file = folder / "starts"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    command = shlex.join([*command, "--port", "{port}"])
    return SimpleNamespace(folder=folder, starts=starts, flags=["--judge.serve", command])


def assert_nothing_is_left(tmp_path):
    deadline = time.monotonic() + 20
    while left := [line for line in command_lines() if str(tmp_path) in line]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)
