"""The GPUs that this process may use, and the reason if there are none."""

import os
import shutil
import subprocess
from importlib.util import find_spec

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    """Return the GPUs that torch can use, each by its name in CUDA_VISIBLE_DEVICES."""
    if not find_spec("torch"):
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = os.environ[VISIBLE].split(",") if VISIBLE in os.environ else map(str, range(count))
    return [name.strip() for name in names][:count]


def unusable_gpu() -> str | None:
    """If the machine has a GPU that torch does not use, name it and the cause."""
    import torch

    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, errors="replace")
    first_line = (listed.stdout or listed.stderr).strip().partition("\n")[0]
    if listed.returncode:
        return f"NVIDIA's driver does not work here. nvidia-smi says: {first_line.rstrip('.')}."
    gpu, _, driver = first_line.rpartition(", ")
    if os.environ.get(VISIBLE) in ("", "-1"):
        return f"This machine's {gpu} is hidden by {VISIBLE}."
    if torch.version.cuda is None:
        cause = "it was built without CUDA"
    else:
        cause = f"it needs a driver for CUDA {torch.version.cuda}"
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause += f", and says: {str(error).partition('. ')[0].rstrip('.')}"
    return (
        f"torch {torch.__version__} cannot use this machine's {gpu}, with driver {driver}: "
        f"{cause}. Install a build of torch that fits the driver, or update the driver."
    )
