"""All that a user has around an evaluation, and can change behind the commands' back."""

import io
import shutil
import sys
from collections import defaultdict
from functools import cache
from itertools import count, product
from random import Random

import av
import numpy as np
import torch
from safetensors.torch import load_file, save

from labinstruct.cli import main
from labinstruct.models.lora import Lora
from labinstruct.models.registry import Model
from tests.support import sampling
from tests.support.data import edit_json, write_tasks
from tests.support.pipelines import GENERATION
from tests.support.server import completion, error
from tests.support.true_scores import (
    LEVELS,
    TASKS,
    find_video,
    metrics_of,
    missed_items,
    picture_in,
    picture_of,
    sample_folder,
    signed_answers,
)

MAX_SAMPLES = 3
MODEL_STATES = ("original", "merged", "reconfigured")
WEIGHTS_FILE, CONFIGURATION = "text_encoder/model.safetensors", "scheduler/scheduler_config.json"
TOOLS = ("tool-1", "tool-2")
FOREIGN = frozenset(f"foreign model {number}" for number in range(20))
JUDGE_AT = {"home": "strict", "moved": "strict", "elsewhere": "impostor"}
"""The judge behind each server. All of them go by the name `vlm`."""
OWN_JUDGE = """
from labinstruct.reward import Answer, Identity, Verdict
from my_rules import RULES
from tests.support.true_scores import picture_in, signed_answers

class Mine:
    identity = Identity(model="mine")

    def answer(self, task, frames):
        answers = signed_answers(f"mine-{version}-{{RULES}}", picture_in(frames.jpegs))
        return [
            Answer(item, Verdict(answer["verdict"]), rationale=answer["rationale"])
            for item, answer in zip(task.checklist, answers)
        ]
"""


class Stock:
    """What is slow to make: tasks, a model in each of its states, and the videos of each."""

    def __init__(self, folder, tiny_wan):
        self.folder, self.adapter = folder, folder / "adapter"
        self.data = write_tasks(folder / "data", "t", LEVELS)
        original = shutil.copytree(tiny_wan, folder / "original")
        (original / "generation.toml").write_text(GENERATION.replace("steps = 4", "steps = 2"))
        lora = Lora(sampling.load(Model.find(str(original))), rank=4, alpha=4, seed=0)
        for weight in lora.weights.values():
            weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
        lora.save(self.adapter)

        # The file is large enough for its fingerprint to be remembered. A long header and unused
        # words put the weights that matter far from both of its ends.
        weights, words = load_file(original / WEIGHTS_FILE), 2**17
        for name in weights.keys() & {"shared.weight", "encoder.embed_tokens.weight"}:
            weights[name] = weights[name].repeat(words // len(weights[name]) + 1, 1)[:words]
        edit_json(original / "text_encoder/config.json", lambda it: it.update(vocab_size=words))
        header = {"notes": " " * 2**20}
        (original / WEIGHTS_FILE).write_bytes(save(weights, header))

        merged, reconfigured = (shutil.copytree(original, folder / s) for s in MODEL_STATES[1:])
        weights["encoder.final_layer_norm.weight"] *= -8
        (merged / WEIGHTS_FILE).write_bytes(save(weights, header))
        edit_json(reconfigured / CONFIGURATION, lambda scheduler: scheduler.update(shift=7.0))

    def videos(self, state, has_adapter, seed):
        """Return the folder of a clean `generate`, with a copy of the model that never changes."""
        if not (out := self.folder / f"{state}-{has_adapter}-{seed}").exists():
            flags = ["--model", self.folder / state, "--data", self.data, "--out", out]
            flags += ["--seed", seed, "--samples", MAX_SAMPLES]
            flags += ["--lora", self.adapter] * has_adapter
            assert main(["generate", *map(str, flags)]) == 0
        return out


class Workbench:
    def __init__(self, folder, stock, servers):
        self.folder, self.stock, self.servers = folder, stock, servers
        self.makers = defaultdict(set)
        """For each picture, the systems that a command may take for its maker."""
        self.is_refused = self.is_lost = lambda judge, picture: False
        for name, server in servers.items():
            server.respond = lambda request, name=name: self._respond(name, request)
            server.requests.clear()

        self.model, self.state = folder / "model", "original"
        shutil.copytree(stock.folder / "original", self.model)
        sys.modules.pop("my_rules", None)  # of an earlier workbench
        self.write_judge(version=1, rules=1)
        self._films, self._models, self.model_of_tool = count(), count(), {}
        for tool, samples in zip(TOOLS, (2, 1), strict=True):
            self.run_tool(tool, samples)

    def swap_model(self, state):
        """Change the files in place, and keep their sizes and dates as a careless copy would."""
        for name in (WEIGHTS_FILE, CONFIGURATION):
            with (self.model / name).open("r+b") as file:
                file.write((self.stock.folder / state / name).read_bytes())
                file.truncate()
            shutil.copystat(self.stock.folder / "original" / name, self.model / name)
        self.state = state

    def expected_videos(self, has_adapter, seed):
        """Return a folder with the videos that the model makes, as it is now."""
        videos = self.stock.videos(self.state, has_adapter, seed)
        for task, number in product(TASKS, range(1, MAX_SAMPLES + 1)):
            picture = picture_of(find_video(sample_folder(videos, number), task))
            self.makers[picture].add((self.state, has_adapter))
        return videos

    def write_judge(self, version, rules):
        self.code = version, rules
        (self.folder / "my_judge.py").write_text(OWN_JUDGE.format(version=version))
        (self.folder / "my_rules.py").write_text(f"RULES = {rules}\n")

    def judge_behind(self, name):
        return JUDGE_AT.get(name) or "mine-{}-{}".format(*self.code)

    def run_tool(self, tool, samples):
        """Another tool fills its folder anew, with the videos of another model."""
        shutil.rmtree(self.folder / tool, ignore_errors=True)
        self.model_of_tool[tool] = f"foreign model {next(self._models)}"
        for task, number in product(TASKS, range(1, samples + 1)):
            self.film(sample_folder(self.folder / tool, number) / f"{task}.mp4")

    def film(self, path):
        """Write a new video. All have the same size, start, middle and end."""
        content, start, length = _blank_film(), 80_000, 20_000
        noise = Random(next(self._films)).randbytes(length)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content[:start] + noise + content[start + length :])
        if model := self.model_of_tool.get(path.relative_to(self.folder).parts[0]):
            self.makers[picture_of(path)].add(model)
        else:
            self.make_anonymous(picture_of(path))

    def make_anonymous(self, picture):
        """Nothing tells a video that was put in by hand from that of any other tool."""
        self.makers[picture] |= FOREIGN

    def makers_of(self, verdicts):
        """Return the systems that may have made all the videos of the checked verdicts."""
        each = [self.makers[verdict.picture] for verdict in verdicts if verdict.is_checked]
        return FOREIGN.union(product(MODEL_STATES, (False, True))).intersection(*each)

    def _respond(self, server, request):
        judge, picture = JUDGE_AT[server], picture_in(request.jpegs)
        if self.is_refused(judge, picture):
            return error(400, "This video breaks the content policy.")
        if self.is_lost(judge, picture):
            return error(503)
        answers = signed_answers(judge, picture, server)
        return completion({"qa_results": answers}, usage=(10**5, 0))


def scores_zero(judge, picture):
    return metrics_of(missed_items(judge, picture))["overall"] == 0


@cache
def _blank_film():
    """It is uncompressed, so any bytes in its frames make a valid video."""
    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        stream = container.add_stream("rawvideo", rate=4, width=160, height=160, pix_fmt="rgb24")
        frame = av.VideoFrame.from_ndarray(np.zeros((160, 160, 3), np.uint8), format="rgb24")
        for number in range(4):
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
