"""Run a command of labinstruct in a process of its own, and measure its memory."""

import subprocess
import sys
from pathlib import Path

# A child's own peak, which unlike ru_maxrss leaves out what its parent held.
MEASURED = """
import sys
from labinstruct.cli import main
status = main(sys.argv[1:])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
sys.exit(status)
"""


def peak_kib(*arguments: object, cwd: Path | None = None) -> int:
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    return int(subprocess.check_output(command, cwd=cwd).split()[-1])
