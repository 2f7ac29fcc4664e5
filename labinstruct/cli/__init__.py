"""The command line. Only the chosen command is imported, so that `--help` stays quick."""

import errno
import sys
from collections.abc import Sequence
from importlib import import_module

from labinstruct.errors import MAKE_ROOM, InputError, RunStopped
from labinstruct.signals import Terminated, sigterm_interrupts

COMMANDS = {
    "demo": "run the whole loop on a simulated lab, on a CPU",
    "data download": "get the official tasks from the Hub",
    "data sources": "list the source videos that are still to collect",
    "data prepare": "cut clips and first frames from the source videos",
    "data check": "list every problem of a data folder",
    "author": "draft training tasks from your own lab videos and photos",
    "approve": "record that you have checked drafted tasks",
    "frames": "write the frames of a video that a judge would see",
    "generate": "generate a video for each task",
    "judge": "answer each task's checklist about its video",
    "score": "compute the paper's nine figures from verdicts",
    "eval": "generate, judge, score and report in one",
    "explain": "say why videos scored as they did",
    "leaderboard": "rank models, beside the paper's",
    "compare": "give paired differences between two models or rounds",
    "agree": "measure how well two judges agree",
    "report": "write a page with tables, curves and videos",
    "train": "fine-tune a LoRA adapter on the checklist reward, or resume",
    "export": "copy out a run's best adapter, with a model card",
    "audit": "test a judge on reference clips that are spoiled in known ways",
    "rate": "serve a page on which people answer the checklists",
    "calibrate": "estimate people's score of all videos from a rated sample",
    "distill": "fine-tune a local judge on a run's verdicts",
}
STOPPED = "stopped, with all that was saved intact."
USAGE = "\n".join(
    [
        "usage: labinstruct COMMAND [--help | OPTIONS]",
        "",
        "Score lab-procedure videos against checklists, and fine-tune video models on that score.",
        "",
        *(f"  {name:<15}{summary}" for name, summary in COMMANDS.items()),
        "",
        "Exit status: 0 done; 1 unfinished, so run it again; 2 bad input.",
    ]
)


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name == "data" and arguments:
        name = f"data {arguments.pop(0)}"
    if name.removeprefix("data ") in ("-h", "--help"):
        print(USAGE)
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(version("labinstruct"))
        return 0
    if name not in COMMANDS:
        return _fail(f"{name!r} is no command.\n\n{USAGE}" if name else f"\n{USAGE}", 2)

    import tyro

    from labinstruct.progress import logging_to_console

    command = import_module(f"labinstruct.cli.{name.replace(' ', '_')}").run
    config = (tyro.conf.FlagCreatePairsOff,)
    try:
        with sigterm_interrupts(), logging_to_console():
            return int(tyro.cli(command, args=arguments, prog=f"labinstruct {name}", config=config))
    except InputError as error:
        return _fail(error, 2)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _fail(f"{STOPPED} {error}. {MAKE_ROOM}", 1)
        return _fail(error, 2)
    except RunStopped as error:
        return _fail(f"{STOPPED} {error}", 1)
    except KeyboardInterrupt as stop:
        status = 143 if isinstance(stop, Terminated) else 130
        return _fail("interrupted. The same command goes on from here.", status)


def _fail(message: object, status: int) -> int:
    print(f"labinstruct: {message}", file=sys.stderr)
    return status
