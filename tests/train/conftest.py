import pytest

from tests.support.processes import start
from tests.support.runs import Run, arbitrary, requests_to, write_setup
from tests.support.server import JudgeServer


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, tiny_wan):
    """A run that nothing disturbed, and its requests, by flags. Each is made only once."""
    folder, made = tmp_path_factory.mktemp("unbroken"), {}
    with JudgeServer() as server:
        server.respond = arbitrary
        recipe = write_setup(folder, tiny_wan(), server.url)

        def of(*flags):
            if flags not in made:
                server.requests.clear()
                run = Run(folder / str(len(made)))
                command = ["train", recipe, "--out", run.path, *flags, "--wandb.mode", "disabled"]
                assert start(folder / "log", *command).wait() == 0
                made[flags] = run, requests_to(server)
            return made[flags]

        yield of
