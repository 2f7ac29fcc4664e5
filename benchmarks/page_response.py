"""Seconds until the report with 2,000 tasks, and the page of 1,000 groups, answer in Chromium.

python benchmarks/page_response.py [TASKS GROUPS]

CPU time is that of this program and of the page's main thread, so other work hardly changes it.
The ratio is to a page with a tenth of the rows.
"""

import io
import random
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from inputs import write_json, write_tasks, write_video
from playwright.sync_api import Page, sync_playwright

from labinstruct import Task
from labinstruct.cli import main

GROUP_SIZE, GROUPS_PER_STEP, TRAINING_TASKS = 8, 48, 50
REASON = "In frames 12 to 18 the hand lifts the pipette, but its tip never enters the bottle. " * 2
RECIPE = {
    "model": {"path": "base"},
    "data": {"train": "data", "test": "data"},
    "lora": {"rank": 4, "alpha": 4},
    "train": {"objective": "grpo"},
    "reward": {},
}
PLAYS = "document.querySelector('#list video')?.currentTime > 0"

draw = random.Random(0)


def verdicts(task: Task) -> dict:
    results = [
        item.model_dump() | {"verdict": draw.choices(["yes", "no"], [4, 1])[0], "rationale": REASON}
        for item in task.checklist
    ]
    return {"task_level": task.level, "qa_results": results}


def write_results(count: int, video: Path) -> str:
    """Two models. Returns the command that writes their page."""
    for task in write_tasks(Path("data"), count):
        for model in ("before", "after"):
            write_json(Path(model, f"{task.id}.json"), verdicts(task))
            Path("videos", model).mkdir(parents=True, exist_ok=True)
            Path("videos", model, f"{task.id}.mp4").hardlink_to(video)
    return "report before after --data data --videos videos --out page.html"


def write_rollouts(count: int, video: Path) -> str:
    tasks = write_tasks(Path("data"), TRAINING_TASKS)
    write_json(Path("run/run.json"), {"id": "run", "recipe": RECIPE, "inputs": {}})
    for step, start in enumerate(range(0, count, GROUPS_PER_STEP), 1):
        folder, groups = Path(f"run/rollouts/round-0001/step-{step:05}"), []
        for slot, task in enumerate(draw.sample(tasks, min(GROUPS_PER_STEP, count - start))):
            for member in range(GROUP_SIZE):
                file = folder / f"group-{slot:03}" / task.id / f"{member:03}.json"
                write_json(file, verdicts(task))
                file.with_suffix(".mp4").hardlink_to(video)
            videos = [{"reward": draw.random(), "advantage": 0} for _ in range(GROUP_SIZE)]
            known = {"task": task.id, "level": task.level, "instruction": task.instruction}
            groups.append(known | {"videos": videos})
        write_json(folder / "rewards.json", {"groups": groups})
    return "report run/rollouts --out page.html"


def response_times(browser: Page, command: str, column: str) -> dict[str, np.ndarray]:
    def write() -> None:
        with redirect_stdout(io.StringIO()):
            assert main(command.split()) == 0

    def play() -> None:
        browser.locator("#list > tbody:not([hidden]) button").first.click()
        browser.wait_for_function(PLAYS)

    actions: dict[str, Callable[[], object]] = {
        "write the page": write,
        "open it": lambda: browser.goto(Path("page.html").resolve().as_uri()),
        "sort": lambda: browser.click(f"[data-name={column}]"),
        "filter": lambda: browser.select_option("#level", "L2"),
        "clear the filter": lambda: browser.select_option("#level", ""),
        "play a row's videos": play,
        "open all rows": lambda: browser.check("#open-all"),
        "jump to the end": lambda: browser.evaluate("scrollTo(0, document.body.scrollHeight)"),
    }
    Path("empty.html").touch()  # so that the page opens in the process that is measured
    browser.goto(Path("empty.html").resolve().as_uri())
    tools = browser.context.new_cdp_session(browser)
    tools.send("Performance.enable")

    def clocks() -> np.ndarray:
        metrics = {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}
        return np.array([time.process_time() + metrics["ThreadTime"], time.perf_counter()])

    seconds = {}
    for name, action in actions.items():
        started = clocks()
        action()
        for _ in range(2):  # the second frame begins when the first is drawn
            browser.evaluate("new Promise(requestAnimationFrame)")
        seconds[name] = clocks() - started
    return seconds


if __name__ == "__main__":
    tasks, groups = map(int, sys.argv[1:] or (2000, 1000))
    cases = [
        ("tasks", tasks, write_results, "change"),
        ("groups", groups, write_rollouts, "spread"),
    ]
    with TemporaryDirectory() as home, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        video = write_video(Path(home, "video.mp4"), "L1")
        for noun, count, write_inputs, column in (case for case in cases if case[1]):
            times = []
            for size in (count // 10, count):
                with TemporaryDirectory(dir=home) as folder, chdir(folder):
                    times.append(response_times(browser, write_inputs(size, video), column))
                    megabytes = Path("page.html").stat().st_size / 1e6
            print(f"{count:,} {noun}, {megabytes:.0f} MB")
            for name, (cpu, wall) in times[1].items():
                ratio = cpu / times[0][name][0]
                print(f"  {name}: {cpu:.2f} s of CPU, {ratio:.1f} times, {wall:.2f} s on the clock")
