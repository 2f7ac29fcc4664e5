"""Find a model's small files, in its folder or on the Hub, and download a LoRA from the Hub."""

from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.liveness import waiting

CONFIGURATION = ["*config.json", "*index.json"]
ON_THE_HUB = "hf://"


class MissingLora(InputError):
    """A dry run goes on without its frozen LoRA."""


def is_folder(model: str) -> bool:
    return Path(model).is_absolute()


def file_of(model: str, name: str, revision: str | None, required: bool = True) -> Path | None:
    """Return the file's local path, or None if the model has no such file."""
    if is_folder(model):
        path = Path(model, name)
        return path if path.is_file() else None
    if model.count("/") != 1:
        return None

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except GatedRepoError:
        raise _gated(model) from None
    except (OSError, ValueError) as error:
        if not required and isinstance(error, FileNotFoundError):
            return None  # offline, and never cached
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"{model} is not a folder, and it cannot be downloaded from the Hub{at}. "
            f"Check the name and the connection. The Hub client says: {error}"
        ) from None


def configuration_folder(model: str, revision: str | None) -> Path:
    """Return a folder that holds at least the configuration files of every component."""
    if is_folder(model):
        return Path(model)

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, revision=revision, allow_patterns=CONFIGURATION))
    except IncompleteSnapshotError as error:  # offline, without the parts that are never loaded
        return Path(error.snapshot_path)


def lora_on_the_hub(address: str, cached_only: bool = False) -> Path:
    """Download hf://OWNER/REPOSITORY[@REVISION]/PATH. PATH is a file, a folder or a pattern."""
    from httpx2 import HTTPError
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    parts = address.removeprefix(ON_THE_HUB).split("/")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    path = Path(*parts[2:])
    wanted = [path, path / "*.safetensors", path / "*adapter_config.json"]
    try:
        with waiting():
            snapshot = snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=list(map(str, wanted)),
                local_files_only=cached_only,
            )
    except GatedRepoError:
        raise _gated(repository) from None
    except (OSError, ValueError, HTTPError) as error:
        raise MissingLora(
            f"The LoRA {address} cannot be downloaded. Check the name and the connection, or name "
            f"a folder that holds it. The Hub client says: {error}"
        ) from None
    return Path(snapshot, path)


def require_access(repository: str, file: str) -> None:
    """Refuse a gated repository from which this account could not download `file`."""
    from httpx2 import HTTPError
    from huggingface_hub import auth_check, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError

    if isinstance(try_to_load_from_cache(repository, file), str):
        return
    try:
        auth_check(repository)
    except GatedRepoError:
        raise _gated(repository) from None
    except (OSError, HTTPError):
        pass  # offline, so access cannot be checked


def _gated(repository: str) -> InputError:
    return InputError(
        f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, and "
        "then run `hf auth login` or set HF_TOKEN."
    )
