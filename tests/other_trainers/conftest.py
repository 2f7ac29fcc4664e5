import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest

from tests.support.data import edit_json, frame_number, reply, write_tasks
from tests.support.server import completion

RECIPE = """
[model]
path = "never-loaded"
[data]
train = "data"
test = "test"
[judge]
model = "vlm"
base_url = "{url}"
retries = 0
[reward]
overall = 0.25
terms = [{{function = "passed_share"}}, {{function = "motion", weight = 0.5}}]
[rollout]
fps = 16
frames = {{L1 = 17, L2 = 49}}
"""


def by_first_number(request):
    """Verdicts that tell numbered videos apart, however they were compressed."""
    number = frame_number(request.images[0]) // 16
    misses = {id_: "no" for n, id_ in enumerate(("q02", "q03", "q05", "q06")) if number >> n & 1}
    return completion(reply(**misses), usage=(1000, 100))


@pytest.fixture
def small_recipe(tmp_path, data, server):
    """Its `t1_L1` has an instruction of its own. The two tasks of Level 2 share theirs."""
    edit_json(data / "specs" / "t1_L1_spec.json", lambda s: s.update(prompt_for_gen="Pour it."))
    write_tasks(tmp_path / "test", "held", ["L1"])
    server.respond = by_first_number
    (tmp_path / "recipe.toml").write_text(RECIPE.format(url=server.url))
    return tmp_path / "recipe.toml"


@dataclass
class Serving:
    process: subprocess.Popen
    url: str
    log: Path

    def post(self, route, document, **options):
        return httpx2.post(self.url + route, json=document, trust_env=False, timeout=600, **options)

    def stop(self):
        self.process.terminate()
        return self.process.wait()


@pytest.fixture
def serve(tmp_path):
    """Start `labinstruct serve` on a free port of loopback."""
    with ExitStack() as stack:

        def start(*flags, **variables):
            process = subprocess.Popen(
                [sys.executable, "-m", "labinstruct", "serve", "--port", "0", *map(str, flags)],
                cwd=tmp_path,
                env=os.environ | {"HF_HUB_OFFLINE": "1"} | variables,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context((log := tmp_path / "serve.log").open("w")),
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), log.read_text()
            return Serving(process, url, log)

        yield start
