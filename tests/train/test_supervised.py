"""Supervised training on reference clips."""

import numpy as np
import pytest
import torch
from PIL import Image

from labinstruct import InputError
from labinstruct.train.objectives.sampling import sample_noise, seeded
from labinstruct.train.objectives.sft import Sft, SftSettings
from labinstruct.train.plan import Plan
from labinstruct.train.recipe_file import load_recipe
from labinstruct.video.sampling import evenly_spaced
from tests.support.data import frame_number, write_video
from tests.support.families import MODELS
from tests.support.runs import Run, assert_same_training
from tests.support.sampling import flow_of

SFT = ["--train.objective", "sft"]


@pytest.mark.parametrize(("count", "shown"), [(5, [0, 10, 20, 30, 40]), (81, None)])
def test_a_clip_of_any_length_is_shown_from_its_first_frame_to_its_last(tmp_path, count, shown):
    frames = evenly_spaced(write_video(tmp_path / "clip.mp4", frames=41), count, lambda each: each)
    numbers = [frame_number(Image.fromarray(frame)) for frame in frames]
    assert numbers == (shown or sorted(numbers))
    assert (len(numbers), numbers[0], numbers[-1]) == (count, 0, 40)


@pytest.mark.parametrize("name", MODELS)
def test_a_flow_decodes_an_encoded_video_from_the_latents_of_its_vae(tiny, name, monkeypatch):
    """Random weights reconstruct nothing, so the VAE's own output and input are compared."""
    family, task, params = tiny.load(name)
    flow, vae, seen = flow_of(family, task, params), family.pipeline.vae, {}
    encode, decode = vae.encode, vae.decode
    monkeypatch.setattr(vae, "encode", lambda *given: seen.setdefault("made", encode(*given)))
    monkeypatch.setattr(vae, "decode", lambda z, *a, **k: decode(seen.setdefault("z", z), *a, **k))
    video = torch.rand(1, 3, params.frames, params.height, params.width) * 2 - 1
    latents = family.encode_video(flow, video)
    assert latents.shape == (1, *flow.latent_mask.shape)
    flow.decode(latents)
    made = seen["made"].latent_dist.mode()  # some models hold the photo in latent frame 0
    torch.testing.assert_close(seen["z"][:, :, 1:], made[:, :, 1:], atol=1e-4, rtol=1e-4)


def test_the_levels_cover_the_schedule_and_the_true_velocity_has_no_loss():
    class Knowing:
        sigmas, latent_mask = np.linspace(1, 0, 65).tolist(), torch.arange(6) > 1

        def velocity(self, x_t, step):
            return (x_t - x_0) / self.sigmas[step] + 9 * ~self.latent_mask

    flow, sft, drawn = Knowing(), Sft(SftSettings(), None, None, 0), set()
    x_0 = sample_noise(flow, seeded([0]))
    for seed in range(100):
        examples = sft.examples(flow, x_0, seed, 1)
        assert [example.step // 16 for example in examples] == [0, 1, 2, 3]
        drawn |= {example.step for example in examples}
        assert all(next(sft.losses(flow, e, None, True)).values < 1e-8 for e in examples)
    assert drawn == set(range(64))


@pytest.mark.thorough
def test_a_run_asks_no_judge_to_train_and_resumes_and_starts_rl(
    cli, train, run, recipe, server, tiny, tmp_path
):
    clip = write_video(recipe.parent / "train/video_clips/train1_L1.mp4")
    flags = [*SFT, *tiny.flags("a14b"), "--rollout.guidance", 3, "--eval.limit", 1]
    assert train(*flags, "--dry-run", "--json").json["rollouts"] == 0
    assert "leaves out 1" in train(*flags).err
    assert train(*flags, "--train.rounds", 2).status == 0
    assert not any(request.task == "train1_L1" for request in server.requests)
    assert [row["round"] for row in run.evaluations] == [0, 1, 2]
    second_expert = run.adapter(expert="transformer_2")
    assert all(weight.any() for weight in second_expert.values())

    unbroken = Run(tmp_path / "unbroken")
    train(*flags, "--train.rounds", 2, "--rollout.guidance", 1, out=unbroken.path)
    assert_same_training(run, unbroken, 2)

    assert cli("export", run.path, "--out", tmp_path / "sft").status == 0
    card = (tmp_path / "sft/README.md").read_text()
    assert ("supervised fine-tuning" in card, "reward" in card) == (True, False)
    then_rl = [*tiny.flags("a14b"), "--lora.init", tmp_path / "sft", "--eval.limit", 1]
    assert train(*then_rl, "--train.steps-per-round", 1, out=tmp_path / "rl").status == 0

    write_video(clip, frames=9)
    assert "data.train/video_clips changed" in train(*flags, "--train.rounds", 3).err


@pytest.mark.parametrize("frames", [3, 40])  # a quarter of Level 1's 10, and four times as many
def test_a_clip_of_the_wrong_length_is_left_out_and_named(recipe, tmp_path, frames):
    def plan(**keys):
        return Plan.of(load_recipe(recipe, {"train.objective": "sft", **keys}), tmp_path / "run")

    write_video(recipe.parent / "train/video_clips/train1_L1.mp4", frames=frames)
    with pytest.raises(InputError, match=r"1 of 1 reference clips .* train1_L1"):
        plan()
    write_video(recipe.parent / "train/video_clips/train2_L2.mp4")
    usual, lenient = plan(), plan(**{"sft.max_speed_ratio": 5})
    assert [task.id for task in usual.training_tasks] == ["train2_L2"]
    assert "train1_L1" in usual.clips.describe()[1]
    assert len(lenient.training_tasks) == 2
    assert ["max_speed_ratio" in str(each.caveats) for each in (usual, lenient)] == [False, True]


def test_missing_broken_or_leaking_clips_are_refused_before_any_work(train, recipe, run, tiny):
    assert "no training task has one" in train(*SFT).err
    clip = write_video(recipe.parent / "train/video_clips/train1_L1.mp4")
    assert "no method encode_video" in train(*SFT, *tiny.flags("hunyuan")).err
    clip.write_bytes((whole := clip.read_bytes())[:99])
    assert "train1_L1.mp4 cannot be read" in train(*SFT).err
    clip.write_bytes(whole)
    (recipe.parent / "test/first_frames/test1_L1.jpg").write_bytes(
        (recipe.parent / "train/first_frames/train1_L1.jpg").read_bytes()
    )
    assert "shares material with held-out tasks" in train(*SFT).err
    assert not run.path.exists()
