"""Know a judge's model by its files or its Hub commit, and its server by its command."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from labinstruct import fingerprints
from labinstruct.files import digest, read_json

CONFIG, ADAPTER = "config.json", "adapter_config.json"
WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".onnx")
# What people and `distill` keep beside a model. No loader reads these.
BESIDE = re.compile(r".*\.(md|html|jsonl|log)|(distilled|agreement)\.json")
SHARD = re.compile(r"-\d+-of-(?=\d+\.\w+$)")
OUTPUT = re.compile(r"^-\S*\b(log|pid|out|output)(file)?\b|^>|\.(log|pid)$")


def of_model(model: str) -> tuple[list[str], list[str]]:
    """Return the fingerprints of its files, and its Hub commits. An adapter includes its base."""
    files, commits, folder = [], [], Path(model)
    if folder.is_dir():
        own = (each for each in folder.glob("[!.]*") if not BESIDE.fullmatch(each.name))
        files.append(fingerprints.of_files(folder, filter(Path.is_file, own)))
    elif folder.is_file():
        shards = folder.parent.glob(SHARD.sub("-*-of-", folder.name))
        files += map(fingerprints.of_file, sorted({folder, *shards}))
    elif snapshot := _snapshot(model, (CONFIG, ADAPTER)):
        commits.append(snapshot.name)
        folder = snapshot
    if (folder / ADAPTER).is_file():
        match read_json(folder / ADAPTER):
            case {"base_model_name_or_path": str(base)} if not Path(base, ADAPTER).exists():
                more_files, more_commits = of_model(base)
                return files + more_files, commits + more_commits
    return files, commits


def hub_commit(model: str) -> str | None:
    """The commit to load. One that is cached stays in use, whatever is pushed to the Hub later."""
    snapshot = _snapshot(model, (CONFIG,))
    return snapshot.name if snapshot else None


def of_command(command: Sequence[str], model: str) -> tuple[list[str], str]:
    """Return the fingerprints of the weights that a command names, and one of all else in it."""
    weights, rest = [], [] if Path(model).exists() else [model]
    for flag, word in _words(command):
        path = Path(word)
        is_folder_of_weights = any(each.suffix in WEIGHTS for each in path.glob("*"))
        if word == model or is_folder_of_weights or path.suffix in WEIGHTS:
            files, commits = of_model(word)
            weights += files
            rest += commits or [word] * (not files)
        elif OUTPUT.search(f"{flag} {path.suffix}"):
            continue  # the server writes there
        elif path.is_file() and (flag or path.suffix in (".py", ".sh")):
            rest.append(fingerprints.of_file(path))
        else:
            rest.append(path.name if path.is_absolute() else word)
    return weights, digest(*rest)


def _words(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each word after the one before it. A word may be a shell's line, or --model=FILE."""
    words = []
    for word in command:
        is_path = len(word) < 255 and Path(word).exists()  # a longer name raises OSError
        words += [word] if is_path else [each[:254] for each in re.findall(r"[^\s=,'\"]+", word)]
    return zip(["", *words], words, strict=False)


def _snapshot(repository: str, files: Sequence[str]) -> Path | None:
    """Return the folder in the Hub's cache that has the first of these files."""
    if repository.count("/") != 1 or Path(repository).exists():
        return None
    from httpx2 import HTTPError
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache

    with suppress(OSError, ValueError, HTTPError):  # whoever loads the model reports that
        for file in files:
            if isinstance(cached := try_to_load_from_cache(repository, file), str):
                return Path(cached).parent
        for file in files:
            if HfApi().file_exists(repository, file):  # unlike a download, it fails fast if offline
                return Path(hf_hub_download(repository, file)).parent
    return None
