"""The cost of knowing a model by its content: the first time, and in a rerun.

python benchmarks/fingerprinting.py [GIGABYTES]

The weights are random bytes in 12 files. Each run is a new process, with a cache of its own folder.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

FILES = 12
BLOCK_BYTES = 10**6
RUN = """
import sys, time
from pathlib import Path
import platformdirs
from labinstruct.models.identity import content_of, revision_of
platformdirs.user_cache_path = lambda name: Path(sys.argv[1], "cache")
started, model = time.perf_counter(), Path(sys.argv[1], "model")
revision_of(model), content_of(model)
print(time.perf_counter() - started)
"""

if __name__ == "__main__":
    gigabytes = float(sys.argv[1]) if sys.argv[1:] else 3.0
    with TemporaryDirectory() as scratch:
        (part := Path(scratch, "model", "transformer")).mkdir(parents=True)
        for number in range(FILES):
            block = os.urandom(BLOCK_BYTES)
            with (part / f"{number}.safetensors").open("wb") as file:
                file.writelines([block] * round(gigabytes * 1e9 / FILES / BLOCK_BYTES))
        command = [sys.executable, "-c", RUN, scratch]
        first, again = (float(subprocess.check_output(command)) for _ in range(2))
    print(
        f"{gigabytes:g} GB: the first run takes {first:.2f} s, and a rerun {again:.3f} s, "
        f"which is {again / first:.4f} of it."
    )
