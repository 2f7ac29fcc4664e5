import shutil

import pytest


@pytest.fixture
def unrehearsable(tiny_wan, tmp_path):
    """The flags for a model that lacks its VAE's configuration. Its dry run is quick."""
    folder = shutil.copytree(tiny_wan(), tmp_path / "unrehearsable")
    (folder / "vae" / "config.json").unlink()
    return ["--model.path", folder]
