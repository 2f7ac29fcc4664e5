import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.tiny_student import save_student
from examples.rewrite_instructions import train_rewriter, write_instructions
from labinstruct import ApiJudge, ChecklistReward, InputError, LocalJudge, load_tasks
from labinstruct.files import digest, locked
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Identity
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.judges.vlm import VisionLanguageModel
from labinstruct.reward.verdicts import Answer, Verdict
from labinstruct.runs.folder import RunFolder, kept_rollouts
from labinstruct.tools.distill.agreement import agreement_with_teacher
from labinstruct.tools.distill.dataset import DistillDataset, Example
from labinstruct.tools.distill.packing import IGNORE_INDEX, batch_of, can_pack, pack
from labinstruct.tools.distill.training import answer_weights
from labinstruct.train.audited import failed_audit
from labinstruct.video.clip import Clip
from tests.support.data import (
    IDS,
    edit_json,
    numbered_frames,
    reply,
    scene,
    write_footage,
    write_json,
    write_tasks,
    write_video,
)
from tests.support.language import save_tiny_llama, save_tiny_qwen_vl
from tests.support.marks import slow
from tests.support.rating import rate_all, rating
from tests.support.runs import arbitrary
from tests.support.server import completion, error

pytestmark = pytest.mark.thorough

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def tiny_vlm(tmp_path_factory):
    return save_tiny_qwen_vl(tmp_path_factory.mktemp("vlm"))


@pytest.fixture
def distill(cli, run, tiny_vlm, tmp_path):
    def command(*flags, source=run.path):
        places = [source, "--out", tmp_path / "judge", "--model", tiny_vlm]
        return cli("distill", *places, "--json", *flags)

    return command


def dataset(tmp_path):
    return [json.loads(row) for row in (tmp_path / "judge/dataset.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("real", [False, slow(True)])
def test_packed_questions_get_the_probabilities_that_the_judge_reads(tiny_vlm, real):
    vlm = VisionLanguageModel(SMOLVLM if real else str(tiny_vlm), "cpu")
    asked = [scene(1, (96, 64))], "Look.\n", ["Is it red?", "Is there a cat, or a dog?", "Dark?"]
    words = ["yes", "no"]
    inputs = pack(vlm, *vlm.prompts(*asked), ["no", "yes", "no"])
    labels = inputs.pop("labels")[0]
    trained = (labels != IGNORE_INDEX).nonzero()[:, 0]
    assert can_pack(vlm)
    assert labels[trained].tolist() == [vlm.reply_token(w) for w in ("no", "yes", "no")]
    assert vlm.reply_token("no") in vlm.first_tokens("no")

    with torch.no_grad():
        logits = vlm.model(**inputs).logits[0, trained - 1]
    odds = torch.stack([logits[:, vlm.first_tokens(word)].logsumexp(1) for word in words], 1)
    expected = torch.tensor(vlm.choose(*asked, words))
    torch.testing.assert_close(odds.softmax(1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen", "smolvlm"])
def test_padding_in_a_batch_changes_no_answer(tiny_vlm, data, tmp_path, kind):
    if kind == "smolvlm":
        save_student(tiny_vlm := tmp_path / "student", load_tasks(data))
    vlm = VisionLanguageModel(str(tiny_vlm), "cpu")
    sequences = []
    for frames, count in ((3, 1), (1, 3)):
        images = [scene(seed, (64, 64)) for seed in range(frames)]
        questions = [f"Question: Is q0{n + 1} met?" for n in range(count)]
        sequences.append(pack(vlm, *vlm.prompts(images, "Look.\n", questions), ["no"] * count))

    def answer_logits(*some):
        inputs = batch_of(some)
        is_answer = inputs.pop("labels")[:, 1:] != IGNORE_INDEX
        return vlm.model(**inputs).logits[:, :-1][is_answer]

    alone = torch.cat([answer_logits(sequence) for sequence in sequences])
    assert len(alone) == 4
    torch.testing.assert_close(answer_logits(*sequences), alone, atol=1e-4, rtol=0)


def test_answers_are_balanced_within_each_question(data):
    task = load_tasks(data)[0]
    mixed, constant = task.checklist[:2]
    examples = [
        Example(task, data, [Answer(mixed, verdict), Answer(constant, Verdict.NO)], None)
        for verdict in [Verdict.NO, *[Verdict.YES] * 4]
    ]
    assert answer_weights(examples, 0) == [[1, 1]] * 5
    rare, common, *_ = answer_weights(examples, 1)
    assert rare == pytest.approx([10 / 3, 2 / 3])
    assert common == pytest.approx([10 / 12, 2 / 3])


@pytest.mark.parametrize(("noticed", "kappa"), [(0, 0), (1, 2 / 7), (4, 1)])
def test_a_student_that_has_not_learnt_cannot_give_the_reward(data, tmp_path, noticed, kappa):
    task = load_tasks(data)[0]

    def answers(failed):
        verdicts = [Verdict.NO] * failed + [Verdict.YES] * (10 - failed)
        return [[Answer(task.checklist[0], verdict)] for verdict in verdicts]

    examples = [Example(task, data, own, Identity(model="teacher")) for own in answers(4)]
    students = {"before": answers(0), "after": answers(noticed)}
    found = agreement_with_teacher(DistillDataset(examples, examples), students).json
    assert found["after"]["kappa"] == pytest.approx(kappa)
    write_json(tmp_path / "student/agreement.json", found)
    refusal = failed_audit(JudgeSettings(model=str(tmp_path / "student")), None)
    assert (found["beats_baselines"], refusal is None) == (kappa > 0, kappa > 0)


def test_a_student_learns_to_look_at_the_video(train, run, distill, server, tmp_path):
    """The rollouts are replaced by dark and bright videos. The teacher fails the dark ones."""
    tasks = load_tasks(many := write_tasks(tmp_path / "many", "m", ["L1"] * 4))
    train("--data.train", many, "--rollout.tasks-per-step", 4, "--train.steps-per-round", 1)
    server.respond = lambda r: completion(reply(q03="yes" if np.mean(r.images) > 128 else "no"))
    with Evaluator(ApiJudge("vlm", server.url), 1) as teacher:
        for number, (task, video) in enumerate(kept_rollouts(RunFolder(run.path), many)):
            pixels = np.full((2, 64, 64, 3), 20 + 200 * (number % 2) + number, np.uint8)
            video.write_bytes(Clip(pixels, 4).to_mp4())
            teacher.submit(task, video, video.with_suffix(".json")).result()
    save_student(student := tmp_path / "student", tasks)
    flags = ["--tune", "all", "--epochs", 20, "--learning-rate", 2e-3, "--micro-batch-size", 4]
    found = distill("--model", student, *flags).json
    assert (found["after"]["kappa"], found["beats_baselines"]) == (1, True)
    assert found["commonest_by_question"]["kappa"] < 1
    assert found["by_dimension"]["Action Fidelity"]["kappa"] == 1
    assert found["by_dimension"]["Visual Safety"]["missed"] == 0


def test_a_student_learns_from_an_audit_of_its_training_tasks_alone(
    cli, train, distill, server, tmp_path
):
    many = write_tasks(tmp_path / "many", "m", ["L1"] * 4)
    train("--data.train", many, "--rollout.tasks-per-step", 4, "--rollout.group-size", 2)

    def audit(data, model):
        for seed, task in enumerate(load_tasks(data), 100 * len(data.name)):
            write_footage(data / f"video_clips/{task.id}.mp4", seed, seconds=1)
        out = tmp_path / f"audit-{data.name}-{model}"
        cli("audit", "--data", data, "--out", out, "--model", model, "--base-url", server.url)
        return out

    for wrong, why in (
        (audit(tmp_path / "dev", "vlm"), "may be held-out"),
        (audit(many, "other"), "Give an audit of the run's judge"),
        (many, "has no audit.json"),
    ):
        result = distill("--audits", wrong, "--limit", 2)
        assert (result.status, why in result.err) == (2, True)

    result = distill("--audits", own := audit(many, "vlm"), own, "--limit", 2)
    [unseen] = {row["task_id"] for row in dataset(tmp_path) if row["split"] == "unseen"}
    borrowed = json.loads((own / "audit.json").read_bytes())["borrowed_from"]
    expected = [
        video.relative_to(own).as_posix()
        for video in own.glob("*/videos/*.mp4")
        if video.stem != unseen
        and not (borrowed[video.stem] == unseen and video.parts[-3] in ("scene_cut", "other_task"))
    ]
    used = [row["video"] for row in dataset(tmp_path) if "/videos/" in row["video"]]
    assert (sorted(used), result.json["audit_clips"]) == (sorted(expected), len(expected))
    assert 21 <= len(used) < 27


def test_a_student_learns_its_teacher_and_plugs_in(cli, train, distill, server, tmp_path):
    server.respond = lambda _: completion(reply(**dict.fromkeys(IDS[2:], "no")))
    train("--rollout.group-size", 2)
    flags = ["--epochs", 4, "--batch-size", 1, "--learning-rate", 5e-3, "--limit", 5]
    result = distill(*flags)
    assert result.status == 0
    assert result.json["before"]["agreement"] < 50 < result.json["after"]["agreement"]
    assert result.json["commonest"] == {"kappa": 0, "agreement": pytest.approx(500 / 7)}
    assert result.json["commonest_by_question"]["kappa"] == 1
    tasks = {
        s: {r["task_id"] for r in dataset(tmp_path) if r["split"] == s} for s in ("train", "unseen")
    }
    assert sorted([*tasks["train"], *tasks["unseen"]]) == ["train1_L1", "train2_L2"]

    weights = tmp_path / "judge/adapter_model.safetensors"
    trained = [
        name for name, matrix in load_file(weights).items() if "lora_B" in name and matrix.any()
    ]
    assert any("merger" in name for name in trained)
    assert not any("visual.blocks" in name for name in trained)
    assert "`train` refuses it" in result.json["notes"][-1]
    saved = weights.stat().st_mtime_ns
    assert (distill(*flags).json, weights.stat().st_mtime_ns) == (result.json, saved)
    assert "other data or settings" in distill().err
    assert "Give a full base model" in distill("--model", tmp_path / "judge").err
    assert "does not divide" in distill("--micro-batch-size", 3).err

    def as_first_released(record):
        for key in ("tune", "balance", "micro_batch_size"):
            del record["settings"][key]
        settings = json.dumps(record["settings"], separators=(",", ":"))
        record["origin"] = digest((tmp_path / "judge/dataset.jsonl").read_text(), settings)

    edit_json(tmp_path / "judge/distilled.json", as_first_released)
    assert (distill(*flags).json, weights.stat().st_mtime_ns) == (result.json, saved)
    assert "other data or settings" in distill(*flags, "--tune", "all").err

    judge = LocalJudge(str(tmp_path / "judge"))
    scores = ChecklistReward(judge)(load_tasks(tmp_path / "dev")[:1], [numbered_frames(5)], fps=4)
    assert (scores.failures, "distilled" in judge.identity.options) == ({}, True)


def test_people_replace_the_teacher_and_any_model_can_be_trained(
    train, run, distill, tmp_path, monkeypatch
):
    train("--rollout.group-size", 2, "--train.steps-per-round", 1)
    with rating(
        run.path / "rollouts", "--out", tmp_path / "r", "--rater", "a", "--sample", 1
    ) as url:
        rate_all(url, q01="unjudgeable")
    monkeypatch.setattr("labinstruct.tools.distill.packing.PACKABLE", ())
    result = distill("--ratings", tmp_path / "r")
    assert (result.status, result.json["human_ratings"], result.json["training_videos"]) == (
        0,
        1,
        2,
    )
    [human] = [row for row in dataset(tmp_path) if row["labelled_by"] == "human"]
    assert human["verdicts"] == ["unjudgeable"] + ["yes"] * 6
    assert [row["video"] for row in dataset(tmp_path)].count(human["video"]) == 1


def test_a_run_without_a_dev_folder_is_distilled_except_for_changed_rollouts(
    train, recipe, run, distill, tmp_path
):
    recipe.write_text(recipe.read_text().replace('dev = "dev"\n', ""))
    many = write_tasks(tmp_path / "many", "m", ["L1"] * 5)
    train("--data.train", many, "--rollout.group-size", 2, "--train.steps-per-round", 1)
    videos = sorted(run.path.glob("rollouts/**/*.mp4"))
    with locked(tmp_path / "judge"):
        assert "Another command is writing" in distill().err
    for video in videos[::2]:
        write_video(video)
    result = distill()
    used = [run.path / row["video"] for row in dataset(tmp_path)]
    assert (result.status, sorted(used)) == (0, videos[1::2])
    assert any(note.startswith("Videos left out") for note in result.json["notes"])

    for video in videos:
        video.write_bytes(b"")
    result = distill()
    assert (result.status, "verdicts are on other frames" in result.err) == (2, True)


def test_a_student_has_one_teacher_and_is_tested_on_other_footage(train, run, distill, tmp_path):
    train("--rollout.group-size", 2, "--train.steps-per-round", 1)
    verdicts = min(run.path.glob("rollouts/**/*.mp4")).with_suffix(".json")
    edit_json(verdicts, lambda stored: stored["judge"].update(model="other"))
    result = distill()
    assert (result.status, "A student has one teacher" in result.err) == (2, True)

    shutil.copy(*sorted(tmp_path.glob("train/first_frames/*")))
    result = distill()
    assert (result.status, "only one source video" in result.err) == (2, True)


def test_verdicts_on_held_out_tasks_are_refused(train, run, distill, tmp_path):
    train("--train.steps-per-round", 1)
    with rating(run.path, "--out", tmp_path / "r", "--rater", "a") as url:
        rate_all(url)
    refusals = [
        distill("--ratings", tmp_path / "r"),
        distill(source=run.path / "eval/round-0001/test"),
    ]
    shutil.copy(
        tmp_path / "train/first_frames/train1_L1.jpg", tmp_path / "test/first_frames/test1_L1.jpg"
    )
    refusals.append(distill())
    assert [(result.status, "held-out" in result.err) for result in refusals] == [(2, True)] * 3
    assert not (tmp_path / "judge").exists()


def test_the_reward_in_trls_form(data, server):
    server.respond = lambda r: error(400) if r.task == "t2_L2" else completion(reply(q05="no"))
    made = []

    def generate(task, instruction):
        made.append((task.id, instruction))
        return numbered_frames(4)

    reward = ChecklistReward(ApiJudge("vlm", server.url)).for_trl(load_tasks(data), generate, fps=4)
    completions = [" Pour.", [{"role": "assistant", "content": "Stir."}]]
    rewards = reward(prompts=["a", "b"], completions=completions, task_id=["t1_L1", "t2_L2"])
    assert rewards == [pytest.approx((2 / 3) ** 0.25), None]
    assert made == [("t1_L1", "Pour."), ("t2_L2", "Stir.")]
    with pytest.raises(InputError, match="task_id column"):
        reward(prompts=["a"], completions=["b"])


def test_the_example_takes_a_grpo_step(data, server, tiny_wan, tmp_path):
    server.respond = arbitrary
    rewriter = str(save_tiny_llama(tmp_path / "llama"))
    trainer = train_rewriter(
        tiny_wan(), data, tmp_path / "out", ApiJudge("vlm", server.url), rewriter
    )
    step = trainer.state.log_history[0]
    assert (trainer.state.global_step, len(server.requests)) == (1, 8)
    assert step["rewards/checklist/std"] > 0 and step["grad_norm"] > 0
    write_instructions(trainer, data, tmp_path / "new.json")
    written = json.loads((tmp_path / "new.json").read_bytes())
    assert [task for task, text in written.items() if text.strip()] == ["t1_L1", "t2_L2", "t3_L2"]
