"""The cost of running a finished evaluation again, at 204 and at 2,040 tasks.

python benchmarks/rerun.py [TASKS ...]

The model is the simulated lab's, untrained, and the judge answers at once.
"""

import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import av
from inputs import write_tasks
from PIL import Image

from labinstruct import Task
from labinstruct.eval import evaluate
from labinstruct.reward import Answer, Frames, Identity, Verdict
from labinstruct.sim.networks import untrained_pipeline

VIDEO = {"height": 16, "width": 32, "frames": 5, "fps": 4, "steps": 1, "guidance": 1}
REPEATS = 3
opened: Counter[str] = Counter()


class Agreeing:
    identity = Identity(model="agreeing")

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        return [Answer(item, Verdict.YES) for item in task.checklist]


def measure(folder: Path, count: int) -> float:
    data, out = folder / f"data-{count}", folder / f"out-{count}"
    tasks = write_tasks(data, count)
    (data / "first_frames").mkdir()
    for task in tasks:
        Image.new("RGB", (32, 16)).save(data / "first_frames" / f"{task.id}.jpg")

    def seconds() -> float:
        opened.clear()
        started = time.process_time()
        overrides = VIDEO | {"text_tokens": 128}
        evaluate(model=folder / "model", data=data, judge=Agreeing(), out=out, overrides=overrides)
        return time.process_time() - started

    first = seconds()
    with patch.object(av, "open", wraps=av.open) as decodings:
        again = min(seconds() for _ in range(REPEATS))
    videos, verdicts = (
        sum(opened[str(file)] for file in out.glob(pattern)) / count
        for pattern in ("videos/*/video.mp4", "verdicts/*.json")
    )
    print(
        f"{count} tasks: a rerun takes {again / first:.3f} of the first run's CPU time. It opens "
        f"each video {videos:.1f} times and each verdict file {verdicts:.1f} times, and decodes "
        f"{decodings.call_count // REPEATS} videos."
    )
    return again


if __name__ == "__main__":
    sys.addaudithook(lambda event, of: opened.update([str(of[0])]) if event == "open" else None)
    with TemporaryDirectory() as scratch:
        untrained_pipeline().save_pretrained(Path(scratch, "model"))
        times = [measure(Path(scratch), int(count)) for count in sys.argv[1:] or (204, 2040)]
    print(f"The last rerun over the first: {times[-1] / times[0]:.1f}")
