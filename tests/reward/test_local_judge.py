import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from labinstruct import ChecklistReward, InputError, LocalJudge, load_tasks
from labinstruct.reward.judges.vlm import VisionLanguageModel
from tests.support.data import write_video
from tests.support.marks import slow
from tests.support.runs import Run

pytestmark = pytest.mark.thorough

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("preamble", [slow("Look.\n"), "Look.\n\n"])
def test_a_real_model_answers_from_the_pictures_as_with_a_prompt_per_question(preamble):
    """Two newlines are one token at the end of a text, and two before a word."""
    questions = [f"Is this picture {colour}? Answer yes or no." for colour in ("red", "blue")]
    red, blue = (Image.new("RGB", (64, 64), colour) for colour in ("red", "blue"))
    vlm = VisionLanguageModel(SMOLVLM, "cpu")
    on_red, on_blue = (vlm.choose([p], preamble, questions, ["yes", "no"]) for p in (red, blue))
    assert on_red[0][0] > on_blue[0][0]
    assert on_blue[1][0] > on_red[1][0]

    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": preamble + questions[1]}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    with torch.no_grad():
        logits = model(**processor(text=text, images=[red], return_tensors="pt")).logits[0, -1]
    yes, no = (
        sum(logits[processor.tokenizer.encode(s, add_special_tokens=False)[0]].exp() for s in forms)
        for forms in (("yes", "Yes", " yes", " Yes"), ("no", "No", " no", " No"))
    )
    assert on_red[1][0] == pytest.approx((yes / (yes + no)).item(), abs=1e-4)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(InputError, match="cannot be loaded"):
        LocalJudge(str(tmp_path))


def test_a_pickled_reward_loads_the_weights_again(data):
    pickled = pickle.dumps(ChecklistReward(LocalJudge(SMOLVLM, device="cpu")))
    assert len(pickled) < 100_000
    video = np.zeros((1, 64, 64, 3))
    assert pickle.loads(pickled)(load_tasks(data)[:1], [video], fps=4).failures == {}


def test_the_judge_command_takes_a_local_model(cli, data, tmp_path):
    write_video(tmp_path / "t1_L1.mp4", frames=8)
    places = ["--data", data, "--videos", tmp_path, "--out", tmp_path / "v", "--level", "L1"]
    assert cli("judge", *places, "--model", SMOLVLM).status == 0
    saved = json.loads((tmp_path / "v" / "t1_L1.json").read_text())
    assert (saved["judge_model"], saved["judge_frames"]) == (SMOLVLM, 2)
    assert all(1 / 3 <= result["confidence"] <= 1 for result in saved["qa_results"])


@pytest.fixture
def served_model(tmp_path):
    """SmolVLM behind `transformers serve`, with one tile per frame to keep it quick."""
    folder = tmp_path / "SmolVLM"
    AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False).save_pretrained(folder)
    AutoModelForImageTextToText.from_pretrained(SMOLVLM).save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, *where]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            yield ["--model", folder, "--base-url", f"http://127.0.0.1:{port}/v1"]
        finally:
            process.kill()


@pytest.mark.slow
def test_a_real_server_takes_the_request_and_its_models_prose_is_no_score(
    cli, data, served_model, tmp_path
):
    """A model this small cannot write the reply, and the server ignores `response_format`."""
    write_video(tmp_path / "t1_L1.mp4", frames=8)
    places = ["--data", data, "--videos", tmp_path, "--out", tmp_path / "v", "--level", "L1"]
    judge = ["judge", *places, *served_model, "--retries", 0, "--temperature", 0, "--json"]
    result = cli(*judge, "--max-completion-tokens", 16)
    assert result.status == 1
    assert result.json["unjudged"]["t1_L1"].startswith("the reply")
    usage = result.json["usage"]
    assert (usage["requests"], usage["estimated_requests"]) == (1, 0)
    assert usage["input_tokens"] > 500
    assert usage["output_tokens"] > 0


@pytest.mark.slow
def test_an_official_task_is_generated_judged_scored_and_trained_on(
    cli, official, tiny_wan, tmp_path
):
    """The release has no first frames, so a picture of coloured blocks stands in."""
    data, task = tmp_path / "data", load_tasks(official)[0].id
    for folder in ("specs", "checklists", "first_frames"):
        (data / folder).mkdir(parents=True)
        for file in official.glob(f"{folder}/{task}_*"):
            shutil.copyfile(file, data / folder / file.name)
    blocks = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(blocks).resize((256, 256), 0).save(data / "first_frames" / f"{task}.jpg")

    videos, verdicts = tmp_path / "videos", tmp_path / "verdicts"
    model = ["--model", tiny_wan(), "--text-tokens", 256]
    assert cli("generate", *model, "--data", data, "--out", videos).status == 0
    cli("judge", "--data", data, "--videos", videos, "--out", verdicts, "--model", SMOLVLM)
    scores = cli("score", "--data", data, "--verdicts", verdicts, "--json").json
    assert scores["coverage"] == {"judged": 1, "total": 1}

    (tmp_path / "recipe.toml").write_text(f"""
        model.path = "{tiny_wan()}"
        data = {{ train = "data", dev = "data", test = "data" }}
        judge.model = "{SMOLVLM}"
        reward.dense = 0.1
        rollout = {{ tasks_per_step = 2, group_size = 4, text_tokens = 256 }}
        eval.text_tokens = 256
        train = {{ rounds = 1, steps_per_round = 1 }}
    """)
    run = Run(tmp_path / "run")
    assert cli("train", tmp_path / "recipe.toml", "--out", run.path, "--allow-leaks").status == 0
    assert run.evaluations[0]["test/pooled/overall"] == scores["pooled"]["overall"]
    assert (run.steps[0]["train/rollouts"], run.steps[0]["train/judge_failures"]) == (8, 0)
