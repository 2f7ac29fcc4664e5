"""A run may train on one judge, and report test under another."""

import pytest

from tests.support.data import reply
from tests.support.server import JudgeServer, completion


@pytest.mark.thorough
def test_it_alone_sees_test_and_sees_nothing_else(cli, train, run, server, tmp_path):
    with JudgeServer() as papers:
        papers.respond = lambda _: completion(reply())
        flags = ["--test-judge.model", "papers", "--test-judge.base-url", papers.url]
        flags += ["--final-eval.limit", 1]
        planned = train(*flags, "--dry-run", "--json").json
        assert (planned["test_judge"]["requests"], planned["evaluation"]["requests"]) == (6, 4)
        assert train(*flags).status == 0

        assert {request.task for request in papers.requests} == {"test1_L1", "test2_L2"}
        assert not any(request.task.startswith("test") for request in server.requests)
        assert [row["test/pooled/overall"] for row in run.evaluations] == [100, 100]
        assert [row["final/pooled/overall"] for row in run.evaluations] == [100, 100]
        assert all(row["dev/pooled/overall"] < 100 for row in run.evaluations)

        cli("export", run.path, "--out", tmp_path / "export")
        card = (tmp_path / "export/README.md").read_text()
        assert ("`papers`" in card, "also gave the reward" in card) == (True, False)
        assert "also gave the reward" not in (run.path / "report.html").read_text()

        assert train(*flags, "--test-judge.concurrency", 1).status == 0
        assert "test_judge.model was 'papers'" in train(*flags, "--test-judge.model", "x").err
        assert "test_judge" in train("--final-eval.limit", 1).err
        other = ["--eval.reuse-base", run.path, "--final-eval.limit", 1]
        assert "it was judged by papers" in train(*other, out=tmp_path / "other").err
