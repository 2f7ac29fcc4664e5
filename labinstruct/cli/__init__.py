"""The command line. Only the chosen command is imported, so that `--help` stays quick."""

import sys
from collections.abc import Sequence
from importlib import import_module

from labinstruct.errors import InputError, RunStopped

COMMANDS = {
    "demo": "run the whole loop on a simulated lab, on a CPU",
    "frames": "write the frames of a video that a judge would see",
    "generate": "generate a video for each task",
    "judge": "answer each task's checklist about its video",
    "score": "compute the paper's nine figures from verdicts",
    "eval": "generate, judge, score and report in one",
    "train": "fine-tune a LoRA adapter on the checklist reward, or resume",
    "export": "copy out a run's best adapter, with a model card",
}
USAGE = "\n".join(
    [
        "usage: labinstruct COMMAND [--help | OPTIONS]",
        "",
        "Score lab-procedure videos against checklists, and fine-tune video models on that score.",
        "",
        *(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        "",
        "Exit status: 0 done; 1 unfinished, so run it again; 2 bad input.",
    ]
)


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help"):
        print(USAGE)
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(version("labinstruct"))
        return 0
    if name not in COMMANDS:
        return _fail(f"{name!r} is no command.\n\n{USAGE}" if name else f"\n{USAGE}", 2)

    import tyro

    command = import_module(f"labinstruct.cli.{name}").run
    config = (tyro.conf.FlagCreatePairsOff,)
    try:
        return int(tyro.cli(command, args=arguments, prog=f"labinstruct {name}", config=config))
    except (InputError, OSError) as error:
        return _fail(error, 2)
    except RunStopped as error:
        return _fail(f"stopped, with the last checkpoint intact. {error}", 1)
    except KeyboardInterrupt:
        return _fail("interrupted. The same command goes on from here.", 130)


def _fail(message: object, status: int) -> int:
    print(f"labinstruct: {message}", file=sys.stderr)
    return status
