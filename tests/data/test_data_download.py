import io
import json
import os
import subprocess
import sys
import zipfile

import pytest

from labinstruct import load_tasks
from labinstruct.data.download import GITHUB_COMMIT
from tests.support.hub import serve_hub
from tests.support.results import NAMES, write_benchmark

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def commits(tmp_path):
    """Laid out by level, unlike a data folder."""
    files = write_benchmark(tmp_path / "source", NAMES[5:7]).rglob("*.json")
    by_level = {f"v1/{file.name[4:6]}/{file.name}": file.read_bytes() for file in files}
    return {FIRST: by_level | {"cuts/006.txt": b"start,end,level", "notes.txt": b"", "a.mp4": b""}}


@pytest.fixture
def official_repository(github):
    """It has the prompts and a list of sources, another task, and no cut times."""
    names = ["rules/vlm_judge.txt", "rules/qa_generation.txt", "video_sources.csv"]
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        for name in [*names, "specs/999_L1_001_physics_spec.json", "../../rules/x.py"]:
            files.writestr(f"LabInstruct-{GITHUB_COMMIT}/data/{name}", "from GitHub")
    github[f"CSU-JPG/LabInstruct/archive/{GITHUB_COMMIT}.zip"] = archive.getvalue()


@pytest.fixture
def download(commits, official_repository, tmp_path):
    with serve_hub(commits) as url:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-m", "labinstruct", "data", "download", "--out", tmp_path / "d"]
        yield lambda *flags, repository="lab/set": subprocess.run(
            [*command, "--repository", repository, *flags],
            env=environment,
            capture_output=True,
            text=True,
        )


def test_any_layout_becomes_a_data_folder_that_stays_at_its_revision(download, commits, tmp_path):
    result = download()
    assert result.returncode == 0, result.stderr
    assert "A subset" in result.stdout
    assert [task.id for task in load_tasks(tmp_path / "d")] == NAMES[5:7]
    assert (tmp_path / "d" / "source_annotations" / "006.txt").is_file()

    commits[SECOND] = {name: data + b" " for name, data in commits[FIRST].items()}
    assert download().returncode == 0
    refused = download("--revision", "main")
    assert refused.returncode == 2
    assert "Nothing was changed" in refused.stderr
    assert json.loads((tmp_path / "d" / "release.json").read_text())["revision"] == FIRST


def test_what_the_hub_lacks_comes_from_github_and_the_rest_is_named(
    download, commits, github, tmp_path
):
    commits[FIRST]["video_sources.csv"] = b"from the Hub"
    published = dict(github)
    github.clear()
    unfinished = download()
    assert (unfinished.returncode, "HTTP 404" in unfinished.stderr) == (1, True)
    assert "Still missing: rules/vlm_judge.txt. An API judge cannot" in unfinished.stdout
    github |= published
    result = download()
    assert (result.returncode, "vlm_judge" in result.stdout) == (0, False)
    assert (tmp_path / "d/rules/vlm_judge.txt").read_text() == "from GitHub"
    assert (tmp_path / "d/video_sources.csv").read_text() == "from the Hub"
    last = result.stdout.splitlines()[-1]
    assert "source_annotations/001.txt. " in last and "first frames of 1 of the 2 tasks" in last


@pytest.mark.parametrize(
    ("repository", "revision", "said"),
    [("lab/gated", "main", "gated."), ("lab/none", "main", "no such"), ("lab/set", "v9", "no rev")],
)
def test_a_refusal_is_explained(download, repository, revision, said):
    result = download("--revision", revision, repository=repository)
    assert result.returncode == 2
    assert said in result.stderr
    assert "Traceback" not in result.stderr


def test_a_release_without_specs_is_no_success(download, commits):
    commits[SECOND] = {"README.txt": b"soon"}
    result = download()
    assert result.returncode == 2
    assert "no *_spec.json" in result.stderr
