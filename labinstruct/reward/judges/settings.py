"""The judge's settings, from a recipe or from flags, and how a judge is created from them."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from labinstruct.data.download import JUDGES_PROMPT, is_official
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, require_writable
from labinstruct.llm.credentials import DEFAULT_KEY_VARIABLE, KeyVariable
from labinstruct.llm.meter import Meter
from labinstruct.llm.usage import Limits
from labinstruct.plugins import is_import_path, load_object
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Identity, Judge, weights
from labinstruct.reward.judges.custom import guarded, load_identity, load_judge
from labinstruct.reward.judges.local import LocalJudge, check_local, local_identity
from labinstruct.reward.judges.prompt_file import BUILT_IN
from labinstruct.reward.verdict_files import judges_in
from labinstruct.schema import Settings, fold

if TYPE_CHECKING:
    from labinstruct.llm.chat import ChatClient
    from labinstruct.reward.judges.api import ApiJudge

MAX_VOTES = 25
# Import paths, because the simulated lab depends on this package and not the other way round.
SIMULATED_JUDGES = {
    "sim": "labinstruct.sim:SimJudge",
    "sim-noisy": "labinstruct.sim.judge:NoisyJudge",
    "sim-lenient": "labinstruct.sim.judge:LenientJudge",
    "sim-last-frame": "labinstruct.sim.judge:LastFrameJudge",
}
# These folders are inside a command's --out.
CACHE = ".judge/cache"
USAGE_FOLDER = ".judge/usage"
VLLM = "vllm"
PORT = "{port}"
# The command that has started servers passes their URLs to its processes in this variable.
SERVED_URLS = "LABINSTRUCT_SERVED_URLS"
NOT_STARTED = "http://not-started.invalid/v1"


class MissingPrompt(InputError):
    """A dry run goes on without the paper's prompt."""


class JudgeChoice(Settings):
    model: str = Field(min_length=1)
    """Name of the model at `base_url`, or of the one to `serve`. Without either: a local model's
    Hub id or folder, `sim`, or your own judge as file.py:name or package.module:name."""
    base_url: str | None = None
    """URL of an OpenAI-compatible endpoint, such as https://api.openai.com/v1."""
    moved: bool = Field(False, exclude=True)
    """Say that this is the judge of earlier results, though its URL, its server's command or its
    Hub commit is new. The results record that. As a flag, it takes no value."""
    serve: tuple[str, ...] = ()
    """Start the judge's server, unless `base_url` is given. It is `vllm`, or any command in which
    {port} stands for the port. The variable VLLM names vLLM's program."""
    gpus: int = Field(1, ge=0, le=64)
    """Number of GPUs for that server. It gets the last of the visible ones."""
    key_variable: KeyVariable = DEFAULT_KEY_VARIABLE
    """Name of the environment variable that holds the endpoint's API key."""
    prompt_file: str | None = None
    """The prompt of an API judge: a file, or `builtin` for labinstruct's own. The default is the
    data folder's rules/vlm_judge.txt if it has one. In a run, that is the test folder."""
    temperature: float | None = Field(None, ge=0)
    """Sampling temperature. It is sent to the endpoint only if set."""
    reasoning_effort: str | None = None
    """Reasoning effort, such as low or high. It is sent to the endpoint only if set."""
    max_completion_tokens: int | None = Field(None, ge=1)
    """Maximum tokens per reply, including reasoning. It is sent to the endpoint only if set."""
    detail: Literal["auto", "low", "high", "original"] | None = None
    """Detail level of the images. It is sent to the endpoint only if set."""
    response_format: Literal["json_object", "json_schema"] | None = None
    """json_schema constrains the reply to the checklist's ids and the three verdicts, and is the
    default with `serve`. Otherwise the default is json_object, as in the paper."""
    no_json_request: bool = False
    """Leave `response_format` out of the requests, for a server that rejects it. As a flag, it
    takes no value."""
    votes: int = Field(1, ge=1, le=MAX_VOTES)
    """Number of times that each video is judged. An item without a majority is unjudgeable."""
    timeout: float = Field(600, gt=0)
    """Seconds to wait for one reply."""
    retries: int = Field(12, ge=0, le=100)
    """Maximum retries of a request. The default outlasts an outage of seven minutes. At most two
    follow unusable replies, which are paid for."""
    concurrency: int = Field(4, ge=1, le=512)
    """Number of videos that each process judges at the same time."""
    device: str | None = None
    """Device of a local judge, such as cuda:1, where a node's processes share one copy of it. By
    default, each process loads a copy on its own GPU, if it has one."""
    cache: str | None = None
    """Folder of cached answers to share between commands. By default each --out has its own."""

    @field_validator("serve", mode="before")
    @classmethod
    def _a_command_takes_the_port(cls, command: Any) -> Any:
        if isinstance(command, str):
            command = [VLLM] if fold(command) == VLLM else shlex.split(command)
        if not isinstance(command, list | tuple):
            return command
        words = list(map(str, command))  # a number need not be quoted
        if words not in ([], [VLLM]) and not any(PORT in word for word in words):
            raise ValueError(f"give {VLLM}, or a command that has {PORT} in place of its port.")
        return words

    @model_validator(mode="after")
    def _a_json_reply_needs_an_endpoint(self) -> Self:
        has_file = self.prompt_file not in (None, "", BUILT_IN)
        if (has_file or self.response_format) and not (self.base_url or self.serve):
            key = "prompt_file" if has_file else "response_format"
            raise ValueError(
                f"{key} needs base_url or serve, because only an API judge writes a JSON reply. "
                f"Set one of them, or remove {key}."
            )
        if self.no_json_request and self.response_format == "json_schema":
            raise ValueError("no_json_request leaves out response_format. Remove one of the two.")
        return self


DEFAULTS = JudgeChoice(model="any")
"""The Python interface takes its defaults from here, so that they are those of the commands."""


class JudgeSettings(Limits, JudgeChoice):
    _begun_with: Identity | None = PrivateAttr(None)
    _has_begun: bool = PrivateAttr(False)

    @property
    def kind(self) -> Literal["hosted", "simulated", "custom", "local"]:
        if self.base_url or self.serve:
            return "hosted"
        if self.model in SIMULATED_JUDGES:
            return "simulated"
        if is_import_path(self.model) and not Path(self.model).is_dir():
            return "custom"
        return "local"

    @property
    def is_served(self) -> bool:
        return bool(self.serve and not self.base_url)

    @property
    def server_key(self) -> str:
        return digest(self.model, str(self.gpus), *self.serve)

    @property
    def url(self) -> str:
        """A served judge has an identity before it has an address."""
        served = json.loads(os.environ.get(SERVED_URLS, "{}"))
        return self.base_url or str(served.get(self.server_key, NOT_STARTED))

    def for_tasks(self, data: Path, tasks: Sequence[Task]) -> Self:
        """Fill in an API judge's prompt and the format of its replies."""
        if self.kind != "hosted":
            return self
        prompt, papers = self.prompt_file, data / JUDGES_PROMPT
        if not (prompt or papers.exists()) and is_official(data, tasks):
            raise MissingPrompt(
                f"These are the benchmark's tasks, but the paper's prompt, {papers}, is missing. "
                f"To get it, run: labinstruct data download --out {data}. To use labinstruct's own "
                f"prompt instead, set the judge's prompt_file to {BUILT_IN}, as in "
                f"--judge.prompt-file {BUILT_IN}."
            )
        prompt = prompt or (str(papers) if papers.exists() else BUILT_IN)
        reply = None if self.no_json_request else self.reply_format
        return self.model_copy(update={"prompt_file": prompt, "response_format": reply})

    @property
    def reply_format(self) -> Literal["json_object", "json_schema"]:
        is_constrained = self.is_served and not self.no_json_request
        return self.response_format or ("json_schema" if is_constrained else "json_object")

    @property
    def is_local(self) -> bool:
        """Whether `model` is a Hub id or a folder, whose weights this process would load."""
        return self.kind == "local" and (self.model.count("/") == 1 or Path(self.model).is_dir())

    @property
    def has_own_device(self) -> bool:
        """Whether a local judge is kept off the processes' GPUs. Plain "cuda" means those GPUs."""
        return self.is_local and self.device not in (None, "", "cuda")

    def open(self) -> Judge:
        """Create the judge. A local judge loads its weights here."""
        if hosted := self.hosted():
            return hosted
        if self.kind == "simulated":
            judge: Judge = load_object(SIMULATED_JUDGES[self.model], "The judge")()
            return judge
        if self.kind == "custom":
            return load_judge(self.model)
        return LocalJudge(self._local_model(), device=self.device)

    def identity(self, judge: Judge | None = None) -> Identity:
        """Return the identity that the verdicts will carry. Without `judge`, no weights load."""
        if judge is not None:
            identity = guarded(judge).identity
        elif self.kind == "custom":
            identity = load_identity(self.model)
        elif self.kind == "local":
            identity = local_identity(self._local_model(), self.device)
        else:
            identity = self.open().identity
        if self.is_served:
            identity = identity.model_copy(update=self._content_of_server())
        moved = self.moved and bool(identity.servers)
        identity = identity.model_copy(update={"votes": self.votes, "moved": moved})
        earlier = self._begun_with
        return identity.after(earlier) if earlier and identity.can_reuse(earlier) else identity

    def _content_of_server(self) -> dict[str, Any]:
        """A server that we start has a new port each time, so its address says nothing."""
        if self.serve == (VLLM,):
            files, commits = weights.of_model(self.model)
            server = " ".join([VLLM, *commits])
        else:
            files, command = weights.of_command(self.serve, self.model)
            server = f"the command {command}"
        return {"weights": digest(*files) if files else "", "servers": [server]}

    def in_begun_run(self, identity: Identity | None, table: Mapping[str, Any]) -> Self:
        """Go on as a run's judge, of which the run has recorded this identity and these keys."""
        was = table.get("base_url"), tuple(table.get("serve") or ())
        has_moved = not identity and was != (self.base_url, self.serve)
        resumed = self.model_copy(update={"moved": self.moved or has_moved})
        resumed._begun_with, resumed._has_begun = identity, True
        return resumed

    def apart_from(self, first: "JudgeSettings") -> Self:
        """A second opinion of the same model must not come from the first one's cache."""
        if not self.cache or self.model != first.model:
            return self
        return self.model_copy(update={"cache": str(Path(self.cache, "second_judge"))})

    def check(self) -> None:
        """Raise InputError if the judge cannot be used. This is free, and no weights load."""
        if self.kind == "hosted":
            self.chat().check()
            return
        if self.kind == "local":
            check_local(self._local_model())
        self.identity()

    def _local_model(self) -> str:
        if not self.is_local:
            raise InputError(
                f"The judge {self.model} is neither a folder nor a Hub id. For a hosted model, "
                "give its base URL too, such as https://api.openai.com/v1. For your own judge, "
                "write file.py:name or package.module:name."
            )
        return self.model

    @property
    def options(self) -> dict[str, Any]:
        """The model's request options that are set."""
        names = {"temperature", "reasoning_effort", "max_completion_tokens"}
        return self.model_dump(include=names, exclude_none=True)

    def chat(self) -> "ChatClient":
        from labinstruct.llm.chat import ChatClient

        return ChatClient(
            self.model,
            self.url,
            self.timeout,
            self.retries,
            self.key_variable,
            self.no_json_request,
        )

    def hosted(self) -> "ApiJudge | None":
        if self.kind != "hosted":
            return None
        from labinstruct.reward.judges.api import ApiJudge  # openai is slow to import

        return ApiJudge(
            self.model,
            self.url,
            detail=self.detail,
            prompt_file=self.prompt_file,
            timeout=self.timeout,
            retries=self.retries,
            key_variable=self.key_variable,
            no_json_request=self.no_json_request,
            response_format=self.reply_format,
            **self.options,
        )

    def cache_folder(self, out: Path) -> Path:
        return Path(self.cache).expanduser() if self.cache else out / CACHE

    def evaluator(self, judge: Judge, out: Path, processes: int = 1) -> Evaluator:
        """Create an evaluator for any judge. Its cache and usage records are kept in `out`."""
        meter = Meter(self, out / USAGE_FOLDER, processes)
        if self.cache:
            require_writable(self.cache_folder(out))
        cache, identity = self.cache_folder(out), self.identity(judge)
        earlier = judges_in(out) if identity.moved else []
        for stored in earlier:
            identity = identity.after(stored)
        has_begun = self._has_begun or bool(earlier)
        return Evaluator(judge, self.concurrency, self.votes, cache, meter, identity, has_begun)
