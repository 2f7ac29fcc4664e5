"""Which evaluations a run makes, which of them it reports, and which it takes from elsewhere."""

import shutil
from unittest.mock import patch

import pytest

from labinstruct.errors import InputError, RunStopped
from labinstruct.estimate.workload import describe_workload, judge_costs
from labinstruct.eval import evaluate
from labinstruct.runs import folder as run_folder
from labinstruct.train import train
from labinstruct.train.evaluation import HeldOutEvaluator
from labinstruct.train.monitor.wandb_logger import WandbLogger
from labinstruct.train.plan import Plan
from labinstruct.train.recipe_file import load_recipe
from tests.support.data import edit_json, reply
from tests.support.processes import finish, start_ranks
from tests.support.runs import Run, arbitrary, write_setup
from tests.support.server import JudgeServer, completion

pytestmark = pytest.mark.thorough

KEYS = {
    "train.rounds": 2,
    "train.steps_per_round": 1,
    "train.keep_checkpoints": 1,
    "rollout.tasks_per_step": 1,
    "eval.height": 48,
    "eval.width": 48,
    "eval.steps": 2,
    "eval.test_every": 2,
    "final_eval.seed": 0,
}
NOT_FINAL = "not the final evaluation"


class Project:
    """A recipe with its data, whose judge likes dev in one round, and test at the default size."""

    def __init__(self, folder, server):
        self.folder, self.server, self.run = folder, server, Run(folder / "run")
        self.good_round = 1
        server.respond = self.respond
        server.requests.clear()

    def respond(self, request):
        if request.task.startswith("train"):
            return arbitrary(request)
        if request.task.startswith("dev"):
            latest = max(self.run.path.glob("checkpoints/round-*"), default=None)
            passes = latest == self.run.checkpoint(self.good_round)
        else:
            passes = request.images[0].height == 64
        return completion(reply(q01="yes" if passes else "no"))

    def train(self, keys=None, out="run"):
        overrides = KEYS | (keys or {})
        return train(self.folder / "recipe.toml", out=self.folder / out, overrides=overrides)

    def evaluate(self, out, **options):
        options |= {"overrides": {"judge.base_url": self.server.url}, "judge": "vlm"}
        model = load_recipe(self.folder / "recipe.toml", {}).model.path
        return evaluate(model=model, data=self.folder / "test", out=self.folder / out, **options)

    def scored(self, split):
        files = self.run.path.glob(f"eval/*/{split}/scores.json")
        return sorted(int(file.parents[1].name[-4:]) for file in files)


def videos_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("video.mp4")}


def stopped_before_the_end():
    return patch.object(HeldOutEvaluator, "evaluate_chosen_round", side_effect=RunStopped("kill"))


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny_wan):
    """Two rounds, of which dev chooses the first, which skipped test."""
    folder = tmp_path_factory.mktemp("original")
    with JudgeServer() as server:
        write_setup(folder, tiny_wan(), server.url)
        project = Project(folder, server)
        with patch.object(WandbLogger, "summarise") as summarise:
            project.result = project.train()
        [project.summary] = summarise.call_args.args
        yield project


@pytest.fixture
def project(original, tmp_path):
    return Project(shutil.copytree(original.folder, tmp_path / "copy"), original.server)


def test_the_final_videos_are_those_of_eval_for_the_base_and_the_chosen_round(project):
    assert [project.scored(s) for s in ("dev", "test", "final")] == [[0, 1, 2], [0, 1, 2], [0, 1]]
    project.evaluate("base")
    project.evaluate("chosen", lora=project.run.checkpoint(1))
    base, chosen = (videos_in(project.run.path / f"eval/round-000{n}/final") for n in (0, 1))
    assert base == videos_in(project.folder / "base")
    assert chosen == videos_in(project.folder / "chosen") != base


def test_every_result_shows_the_final_scores_and_the_curves_do_not(original, project, cli):
    result, run = original.result, project.run
    assert (result.best_round, list(result.final)) == (1, [0, 1])
    assert result.final[1].pooled.overall == 100 > result.test[1].pooled.overall
    assert ["2 steps" in each[1].labels for each in (result.test, result.final)] == [True, False]
    assert (original.summary["result/round"], original.summary["result/split"]) == (1, "final")
    tokens = [row["cost/judge_tokens"] for row in run.evaluations]  # round 1's final came last
    assert tokens[0] < tokens[1] < tokens[2] < original.summary["cost/judge_tokens"]
    assert original.summary["result/after/pooled/overall"] == 100
    assert [row.get("final/pooled/overall") for row in run.evaluations] == [100, 100, None]
    assert all(row["test/pooled/overall"] < 100 for row in run.evaluations)

    printed = cli("train", run.path / "recipe.toml", "--out", run.path, "--json")
    assert (printed.json["pooled"]["overall"], project.server.requests) == (100, [])
    ranked = cli("leaderboard", run.path, f"{run.path}:0", "--json").json
    assert [row["pooled"]["overall"] for row in ranked["models"]] == [100, 100]
    page = (run.path / "report.html").read_text()
    assert "round-0001/final/videos" in page and "/test/videos" not in page
    assert "Overall on test, with 2 steps at 48 x 48" in page
    cli("export", run.path, "--out", project.folder / "adapter")
    card = (project.folder / "adapter/README.md").read_text()
    assert "| this adapter | 100.0 | 100.0 | 100.0 | 2/2 |" in card
    assert "num_inference_steps=4" in card and '"steps": 4' in card


def test_scores_of_the_two_settings_are_never_paired_in_silence(project, cli):
    run = project.run.path
    rounds = cli("compare", f"{run}:0", f"{run}:2", "--json").json
    assert (rounds["pooled"]["overall"], NOT_FINAL in str(rounds)) == (0, True)
    for command in ("compare", "leaderboard"):
        mixed = cli(command, run / "eval/round-0000/final", f"{run}:2", "--json").json
        assert "2 steps" in str(mixed)
    assert "has no final evaluation" in cli("leaderboard", run / "eval/round-0002/final").err


def test_an_extended_run_that_is_killed_says_what_it_shows_and_then_finishes(project, cli):
    run, adapter = project.run.path, project.folder / "adapter"
    project.good_round = 3
    file = run / "eval/round-0001/dev/scores.json"  # round 3 must beat it
    edit_json(file, lambda scores: [t.update(overall=90) for t in scores["tasks"].values()])
    with stopped_before_the_end(), pytest.raises(RunStopped):
        project.train({"train.rounds": 4})
    assert (project.scored("test"), project.scored("final")) == ([0, 1, 2, 4], [0, 1])
    assert "Round 1 is shown instead" in str(cli("leaderboard", run, "--json").json["notes"])
    assert "Round 3 is the best on dev, but" in (run / "report.html").read_text()
    assert "eval.test_every" in cli("leaderboard", f"{run}:3").err
    assert cli("export", run, "--out", adapter).status == 0
    assert "had no test scores" in (adapter / "README.md").read_text()

    assert list(project.train({"train.rounds": 4}).final) == [0, 3]
    assert (project.scored("final"), project.run.checkpoint(1).exists()) == ([0, 1, 3], False)
    assert "round-0003/final/videos" in (run / "report.html").read_text()
    cli("export", run, "--out", adapter)
    assert "| this adapter | 100.0 |" in (adapter / "README.md").read_text()
    (adapter / "README.md").write_text("mine")
    assert "was kept" in cli("export", run, "--out", adapter).err
    assert (adapter / "README.md").read_text() == "mine"


def test_without_its_final_evaluation_a_result_names_its_settings(original, project, cli):
    run = project.run.path
    shutil.rmtree(run / "eval/round-0001/final")
    change = cli("compare", f"{run}:0", run, "--json").json
    assert (change["pooled"]["overall"], NOT_FINAL in str(change)) == (0, True)
    cli("export", run, "--out", project.folder / "adapter")
    card = (project.folder / "adapter/README.md").read_text()
    assert NOT_FINAL in card and "num_inference_steps=2" in card

    with pytest.raises(InputError, match=r"final_eval\.steps was 4 and is now 3"):
        project.train({"final_eval.steps": 3})
    with pytest.raises(InputError, match=r"\[final_eval\] was removed"):
        project.train({"final_eval": None})
    shutil.rmtree(run / "eval/round-0000/final")
    assert project.train({"final_eval": None}).final == {}
    project.train()
    assert videos_in(run / "eval") == videos_in(original.run.path / "eval")


@pytest.mark.parametrize(
    ("other", "said"),
    [("round-0000/final", "is not that of round 1"), ("round-0001/test", "steps 2, not 4")],
)
def test_final_scores_are_tied_to_their_adapter_and_settings(project, cli, other, said):
    run = project.run.path
    shutil.copytree(run / "eval" / other, run / "eval/round-0001/final", dirs_exist_ok=True)
    for command in (["leaderboard", run], ["export", run, "--out", project.folder / "adapter"]):
        result = cli(*command)
        assert (result.status, said in result.err) == (2, True)


@pytest.mark.slow
def test_two_sharded_ranks_complete_an_earlier_rounds_evaluations(original, project):
    run = project.run.path
    for lost in ("round-0000/final", "round-0001/test", "round-0001/final"):
        shutil.rmtree(run / "eval" / lost)
    flags = ["--out", run, "--model.shard", "true", "--eval.reuse-base", original.run.path]
    finish(start_ranks(2, project.folder, "train", run / "recipe.toml", *flags))
    assert videos_in(run / "eval") == videos_in(original.run.path / "eval")


def test_a_sweep_evaluates_the_base_model_once(original, project):
    keys = {"eval.reuse_base": project.run.path, "train.rounds": 1, "seed": 5}
    made = []

    def stop(_, round_, splits, to_generate):
        made.append(videos_in(project.folder / "second/eval"))
        raise RunStopped("kill")

    with patch.object(HeldOutEvaluator, "_evaluate", stop), pytest.raises(RunStopped):
        project.train(keys, "second")
    assert [len(videos) for videos in made] == [6]
    shutil.rmtree(project.run.path)
    project.server.requests.clear()
    second = project.train(keys, "second")
    held_out = [r for r in project.server.requests if not r.task.startswith("train")]
    assert len(held_out) == 6  # round 1's dev, test and final evaluation
    assert second.final[0].tasks == original.result.final[0].tasks


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"final_eval.steps": 3}, "steps 4, not 3"),
        ({"final_eval.seed": 1}, "seed 0, not 1"),
        ({"final_eval.samples": 2}, "samples 1, not 2"),
        ({"final_eval": None}, "height 32, not 48"),
        ({"judge.votes": 3}, "was judged by"),
        ({"model.vae_tiling": True}, "vae_tiling None, not True"),
        ({"data.test": "dev", "data.dev": "test"}, "lacks the tasks dev"),
        ({"eval.reuse_base": "run/eval/round-0001/final"}, "made with adapter"),
        ({"eval.reuse_base": "nowhere"}, "not a finished evaluation"),
    ],
)
def test_a_base_evaluation_of_another_origin_is_refused(project, monkeypatch, keys, said):
    monkeypatch.chdir(project.folder)
    with pytest.raises(InputError, match=f"eval.reuse_base: .*{said}"):
        project.train({"eval.reuse_base": "run/eval/round-0000/final"} | keys, "second")
    assert not project.server.requests and not (project.folder / "second").exists()


def test_the_bill_counts_the_videos_that_the_run_makes(project):
    def bill(keys):
        recipe = load_recipe(project.folder / "recipe.toml", KEYS | keys)
        plan = Plan.of(recipe, project.folder / "second")
        counts = describe_workload(plan, judge_costs(plan)).document
        return counts["evaluation_videos"], counts["final_evaluation_videos"]

    assert bill({}) == (len(videos_in(project.run.path / "eval")), 4) == (16, 4)
    assert bill({"eval.reuse_base": project.run.path}) == (10, 2)
    project.evaluate("base")
    keys = {"eval.reuse_base": project.folder / "base", "train.rounds": 1}
    assert bill(keys) == (10, 2)
    project.server.requests.clear()
    second = project.train(keys, "second")
    assert videos_in(project.folder / "base") == videos_in(second.final[0].folder)
    assert sum(not r.task.startswith("train") for r in project.server.requests) == 10 + 1  # trial


def test_a_smoke_run_times_a_final_video_and_tries_the_judge_at_that_size(project, cli):
    run, out = project.run.path, project.folder / "second"
    sizes = ["--final-eval.height", 48, "--final-eval.width", 48]
    measured = cli("train", run / "recipe.toml", "--out", out, *sizes, "--smoke", "--json").json
    assert project.server.requests[0].images[0].height == 2 * 48
    assert len(videos_in(out / "smoke-1/final_eval")) == 1
    assert measured["evaluation_hours"] * 3600 > 2 * measured["final_video_seconds"] > 0


def test_without_a_final_evaluation_every_command_shows_the_round_that_dev_chose(
    cli, recipe, run, server
):
    def command():
        flags = ["--train.rounds", 2, "--train.steps-per-round", 1, "--json"]
        return cli("train", recipe, "--out", run.path, *flags).json

    command()
    for round_, overall in ((1, 100), (2, 0)):
        file = run.path / f"eval/round-000{round_}/dev/scores.json"
        edit_json(
            file, lambda s, o=overall: [task.update(overall=o) for task in s["tasks"].values()]
        )
    first, last = (cli("score", "--verdicts", f"{run.path}:{n}", "--json").json for n in (1, 2))
    chosen = cli("score", "--verdicts", run.path, "--json").json
    assert command()["origin"] == chosen["origin"] == first["origin"] != last["origin"]

    with patch.object(
        run_folder, "adapter_fingerprint", wraps=run_folder.adapter_fingerprint
    ) as hashed:
        (run.checkpoint(1) / "pytorch_lora_weights.safetensors").touch()
        assert (
            cli("report", f"{run.path}:1", f"{run.path}:0", "--out", run.path / "pair").status == 0
        )
    assert hashed.call_count == 1
