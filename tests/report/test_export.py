import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.data import edit_json, reply


def set_overalls(run, split, by_round):
    for round_, overalls in enumerate(by_round):
        tasks = {task: {"overall": value} for task, value in overalls.items()}
        file = run.path / f"eval/round-{round_:04}/{split}/scores.json"
        edit_json(file, lambda scores, tasks=tasks: scores.update(tasks=tasks))


@pytest.mark.thorough
def test_dev_chooses_on_the_tasks_that_every_round_has(cli, train, run, tmp_path, monkeypatch):
    train("--train.rounds", 3, "--train.steps-per-round", 1)
    dev = [{"a": a, "b": 0, "c": 0} for a in (10, 20, 50)] + [{"a": 40, "c": 0}]
    set_overalls(run, "dev", dev)
    set_overalls(run, "test", [{"a": 0}, {"a": 100}, {"a": 0}, {"a": 100}])
    monkeypatch.chdir(tmp_path)
    result = cli("export", run.path)
    assert result.out == "checkpoints/run-round-0002\n"
    exported = load_file(tmp_path / result.out.strip() / "pytorch_lora_weights.safetensors")
    torch.testing.assert_close(exported, run.adapter(2), atol=0, rtol=0)
    assert cli("export", run.path).status == 0

    set_overalls(run, "dev", [{"a": 90}, {"a": 30}, {"a": 20}, {"a": 10}])
    for file in run.path.glob("eval/round-0000/dev/verdicts/*.json"):
        edit_json(file, lambda verdicts: verdicts.update(reply()))
    assert "No round has done better" in cli("export", run.path).err
    assert cli("export", run.path, "--out", result.out.strip()).status == 2


@pytest.mark.thorough
def test_the_card_has_the_scores_and_keeps_a_users_edits(cli, train, run, tmp_path):
    train()
    cli("export", run.path, "--out", tmp_path / "adapter")
    card = (tmp_path / "adapter" / "README.md").read_text()
    figures = (run.evaluations[1][f"test/{view}/overall"] for view in ("L1", "L2", "pooled"))
    assert "| this adapter | {:.1f} | {:.1f} | {:.1f} | 2/2 |".format(*figures) in card

    file = tmp_path / "adapter" / "README.md"
    for edited in (card.replace("lab procedures", "my lab"), f"{card}Mine.\n", "Mine.\n", ""):
        file.write_text(edited)
        assert "was kept" in cli("export", run.path, "--out", file.parent).err
        assert file.read_text() == edited
    file.unlink()
    assert "was kept" not in cli("export", run.path, "--out", file.parent).err
    assert file.read_text() == card


@pytest.mark.thorough
def test_export_does_without_the_base_model(cli, train, run, tiny_wan, tmp_path):
    model = shutil.copytree(tiny_wan(), tmp_path / "model")
    train("--model.path", model)
    shutil.rmtree(model)
    assert cli("export", run.path, "--out", tmp_path / "adapter").status == 0
    assert "WanImageToVideoPipeline" in (tmp_path / "adapter" / "README.md").read_text()


@pytest.mark.thorough
def test_any_round_is_exported_and_marked(cli, train, run, tiny_wan, data, tmp_path):
    train("--train.rounds", 2, "--train.steps-per-round", 1)
    set_overalls(run, "dev", [{"a": 10}, {"a": 20}, {"a": 30}])
    out = tmp_path / "adapter"
    assert "Dev did not choose" in cli("export", f"{run.path}:1", "--out", out).err
    exported = load_file(out / "pytorch_lora_weights.safetensors")
    torch.testing.assert_close(exported, run.adapter(1), atol=0, rtol=0)
    assert "round 1, which dev did not choose" in (out / "README.md").read_text()

    one = ["generate", "--model", tiny_wan(), "--image", data / "first_frames/t1_L1.jpg"]
    one += ["--prompt", "fill the red beaker", "--out"]
    assert "Dev did not choose" in cli(*one, tmp_path / "tuned.mp4", "--lora", out).err
    converted = out / "comfyui/labinstruct-round-0001.safetensors"
    assert "Dev did not choose" in cli(*one, tmp_path / "comfy.mp4", "--lora", converted).err
    cli(*one, tmp_path / "base.mp4")
    assert (tmp_path / "tuned.mp4").read_bytes() != (tmp_path / "base.mp4").read_bytes()

    converted.unlink()
    set_overalls(run, "dev", [{"a": 10}, {"a": 20}, {"a": 15}])
    assert "not choose" not in cli("export", f"{run.path}:1", "--out", out).err
    assert "round 1, the best on dev" in (out / "README.md").read_text()
    assert not list(out.rglob("NOT_CHOSEN_BY_DEV.txt"))
    assert converted.exists()
    for round_, message in ((0, "precedes training"), (3, "no evaluated round 3")):
        assert message in cli("export", f"{run.path}:{round_}").err


def test_a_folder_that_is_no_run(cli, tmp_path):
    result = cli("export", tmp_path)
    assert result.status == 2
    assert "is not a run" in result.err


@pytest.mark.thorough
def test_an_unjudged_task_gives_the_card_bounds_and_no_gain(cli, train, run, server, tmp_path):
    train()
    for round_ in (0, 1):
        first, second = sorted(run.path.glob(f"eval/round-000{round_}/test/verdicts/*.json"))
        edit_json(first, lambda verdicts: verdicts.update(reply()))
        edit_json(second, lambda verdicts: verdicts.update(reply(q01="no")))
    second.unlink()
    assert cli("export", run.path, "--out", tmp_path / "adapter").status == 0
    card = (tmp_path / "adapter" / "README.md").read_text()
    assert "| 100.0 | 0.0 | 50.0 | 2/2 |" in card
    assert "| 100.0 | 0.0 to 100.0 | 50.0 to 100.0 | 1/2 |" in card
