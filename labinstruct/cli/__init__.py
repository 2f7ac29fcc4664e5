"""The command line. Only the chosen command is imported, so that `--help` stays quick."""

import errno
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from labinstruct.distributed.launch import OWN_WORKER
from labinstruct.errors import MAKE_ROOM, InputError, RunStopped
from labinstruct.signals import Terminated, sigterm_interrupts

COMMANDS_BY_JOB = {
    "Try it": {
        "demo": "Run the whole loop on a simulated lab, on a CPU.",
    },
    "Get data": {
        "data download": "Download the official tasks and the judge's prompt.",
        "data sources": "List the source videos that you still need to collect.",
        "data prepare": "Cut clips and first frames from the source videos.",
        "data check": "List every problem of a data folder.",
        "author": "Draft training tasks from your videos, photos and tables, or from nothing.",
        "approve": "Record that you have checked drafted tasks.",
    },
    "Benchmark a model": {
        "eval": "Generate videos or take existing ones, judge them, and write a report.",
        "generate": "Generate a video for each task, or one from a photo.",
        "judge": "Answer each task's checklist about its video.",
        "score": "Compute the paper's nine metrics from verdicts.",
    },
    "Fine-tune a model": {
        "train": "Train a LoRA adapter on the checklist reward, or resume a run.",
        "export": "Copy a run's best adapter, or any round's, to a folder with a model card.",
        "serve": "Give the reward to another trainer over HTTP.",
    },
    "Read results": {
        "report": "Write a page with tables, curves and videos.",
        "leaderboard": "Rank models beside those of the paper.",
        "compare": "Compute paired differences between two models or rounds.",
        "explain": "Show why videos scored as they did.",
    },
    "Check or improve a judge": {
        "frames": "Write the frames of a video that a judge would see.",
        "audit": "Test a judge on reference clips that are corrupted in known ways.",
        "agree": "Measure how well two judges agree.",
        "rate": "Serve a page on which people answer the checklists.",
        "calibrate": "Estimate the human score of all videos from a rated sample.",
        "distill": "Fine-tune a local judge on a run's verdicts.",
    },
}
COMMANDS = [name for commands in COMMANDS_BY_JOB.values() for name in commands]
STOPPED = "stopped, with all that was saved intact."


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    debug = "--debug" in words
    name, *arguments = [word for word in words if word != "--debug"] or [""]
    if name == "data" and arguments:
        name = f"data {arguments.pop(0)}"
    if name.removeprefix("data ") in ("-h", "--help"):
        print(_usage())
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(version("labinstruct"))
        return 0
    if name not in COMMANDS:
        problem = f"There is no command {name!r}." if name else "Name a command."
        print(f"labinstruct: {problem}\n\n{_usage()}", file=sys.stderr)
        return 2

    try:
        return _run(name, arguments, debug)
    except (InputError, OSError, RunStopped, KeyboardInterrupt) as error:
        from labinstruct.progress import printable_lines

        message, status = _explain(error)
        if isinstance(error, KeyboardInterrupt) and OWN_WORKER in os.environ:
            return status  # the command that started this process says why
        details = traceback.format_exc() if debug else ""
        print(printable_lines(f"{details}labinstruct: {message}"), file=sys.stderr)
        return status


def _run(name: str, arguments: list[str], debug: bool) -> int:
    import tyro

    from labinstruct.progress import logging_to_console

    command = import_module(f"labinstruct.cli.{name.replace(' ', '_')}").run
    words = arguments  # a job's processes get the arguments as they were given
    if name == "train":
        from labinstruct.cli.own_keys import gather_own_keys
        from labinstruct.train.monitor.sweep import as_typed

        words = gather_own_keys([word for each in arguments for word in as_typed(each)])
    config = (tyro.conf.FlagCreatePairsOff,)
    with sigterm_interrupts(), logging_to_console(debug):
        result = tyro.cli(command, args=words, prog=f"labinstruct {name}", config=config)
        if isinstance(result, int):
            return result
        return int(result.run([name, *arguments, *(["--debug"] if debug else [])]))  # a `Job`


def _explain(error: BaseException) -> tuple[str, int]:
    """Return the message for an expected error, and the exit status."""
    if isinstance(error, KeyboardInterrupt):
        status = 143 if isinstance(error, Terminated) else 130
        return "interrupted. The same command goes on from here.", status
    if isinstance(error, RunStopped):
        return f"{STOPPED} {error}", 1
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{STOPPED} {error}. {MAKE_ROOM}", 1
    return str(error), 2


def _usage() -> str:
    lines = [
        "usage: labinstruct COMMAND [--help | OPTIONS] [--debug]",
        "",
        "Score lab-procedure videos against checklists, and fine-tune video models on that score.",
    ]
    for job, commands in COMMANDS_BY_JOB.items():
        lines += ["", f"{job}:", *(f"  {name:<15}{text}" for name, text in commands.items())]
    lines += [
        "",
        "With --debug, any command logs more, and shows the traceback of an error.",
        "The exit status is 0 when done, 1 when unfinished (run it again), and 2 for bad input.",
    ]
    return "\n".join(lines)
