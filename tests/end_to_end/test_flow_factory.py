"""Flow-Factory, unchanged, learns from `labinstruct serve`.

FLOW_FACTORY_PYTHON names the interpreter of an environment that has it (commit a0b2bc5).
"""

import os
import tarfile

import pytest

from benchmarks.peer_trainer import Trial, evaluate, labinstruct, train_flow_factory
from labinstruct.data.task import Level
from labinstruct.sim.data import SPLITS, write_data
from tests.end_to_end.test_learning import BASE, TASKS

PYTHON = os.environ.get("FLOW_FACTORY_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs FLOW_FACTORY_PYTHON")]


def test_its_adapter_gains_on_test(tmp_path, monkeypatch):
    for split, count in TASKS.items():
        monkeypatch.setitem(SPLITS, split, {Level.L1: count})
    write_data(tmp_path / "data", seed=0)
    with tarfile.open(BASE) as archive:
        archive.extractall(tmp_path, filter="data")

    trained = train_flow_factory(tmp_path, tmp_path / "peer", Trial("nft", 3e-3), PYTHON)
    assert trained.cost["rollout"] == 640
    evaluate(tmp_path, "test", tmp_path / "before")
    evaluate(tmp_path, "test", tmp_path / "after", trained.adapter)
    gain = labinstruct("compare", tmp_path / "before", tmp_path / "after")
    assert gain["intervals"]["L1"]["overall"][0] > 0
