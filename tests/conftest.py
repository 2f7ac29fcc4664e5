import gc
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import pytest
from hypothesis import settings

from labinstruct.cli import main
from labinstruct.github import MIRROR
from tests.support.data import TASKS, write_tasks, write_video
from tests.support.hub import serve_files
from tests.support.server import JudgeServer
from tests.support.serving import serve_through_program

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ.pop("OPENAI_API_KEY", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

OFFICIAL = Path(__file__).parents[2] / "shared" / "data" / "official"


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: not item.parent.get_closest_marker("thorough"))
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Every garbage collection would otherwise walk through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def user_cache(tmp_path_factory):
    """Keep the features of the tests' pictures out of the developer's own cache."""
    folder = tmp_path_factory.mktemp("user-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platformdirs, "user_cache_path", lambda name: folder / name)
        yield folder


@pytest.fixture(scope="session", autouse=True)
def github_on_loopback():
    with serve_files({}) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv(MIRROR, url)
        yield


@pytest.fixture
def github(monkeypatch, tmp_path):
    """The files of a GitHub on loopback, by path. Nothing is cached from it yet."""
    files = {}
    with serve_files(files) as url:
        monkeypatch.setenv(MIRROR, url)
        monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache" / name)
        yield files


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def official():
    if not OFFICIAL.is_dir():
        pytest.skip("the official sample tasks are not beside the checkout")
    return OFFICIAL


@pytest.fixture
def data(tmp_path):
    """Tasks `t1_L1`, `t2_L2` and `t3_L2`."""
    return write_tasks(tmp_path / "data", "t", ["L1", "L2", "L2"])


@pytest.fixture
def server():
    with JudgeServer() as running:
        yield running


@pytest.fixture
def served(tmp_path, server, monkeypatch):
    return serve_through_program(tmp_path / "served", server, monkeypatch)


@pytest.fixture
def videos(tmp_path):
    for task in TASKS:
        write_video(tmp_path / "videos" / task / "video.mp4")
    return tmp_path / "videos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "verdicts"


@pytest.fixture
def judge(cli, data, videos, out, server):
    def run(*flags, model="vlm", url=server.url):
        places = ["--data", data, "--videos", videos, "--out", out]
        return cli("judge", *places, "--model", model, "--base-url", url, *flags)

    return run


@pytest.fixture(scope="session")
def tiny_wan(tmp_path_factory):
    """The folder of a tiny real pipeline, by variant."""
    from tests.support.pipelines import save_tiny_wan

    root = tmp_path_factory.mktemp("models")

    def folder(variant="plain"):
        if not (root / variant).exists():
            save_tiny_wan(root / variant, variant)
        return root / variant

    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny real pipeline of each family."""
    from tests.support.families import TinyModels

    return TinyModels(tmp_path_factory.mktemp("families"))


@pytest.fixture
def recipe(tmp_path, tiny_wan, server):
    from tests.support.runs import arbitrary, write_setup

    server.respond = arbitrary
    return write_setup(tmp_path, tiny_wan(), server.url)


@pytest.fixture
def run(tmp_path):
    from tests.support.runs import Run

    return Run(tmp_path / "run")


@pytest.fixture
def train(cli, recipe, run):
    return lambda *flags, out=run.path: cli("train", recipe, "--out", out, *flags)


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context()
        # Intercept from the start: a request can slip past a first route on a page that is open.
        context.route("no request matches this", lambda route: route.continue_())
        yield context.new_page()
