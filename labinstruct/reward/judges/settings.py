"""Which judge to use and how, as a recipe or the flags say it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from labinstruct.errors import InputError
from labinstruct.files import require_writable
from labinstruct.llm.meter import Meter
from labinstruct.llm.usage import Limits
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import KEY_VARIABLE, Identity, Judge, Metered
from labinstruct.reward.judges.local import LocalJudge, check_local, local_identity
from labinstruct.schema import Settings

if TYPE_CHECKING:
    from labinstruct.llm.chat import ChatClient
    from labinstruct.reward.judges.api import ApiJudge

MAX_VOTES = 25
# Within a command's --out.
CACHE = ".judge/cache"
LEDGER = ".judge/usage"


class JudgeChoice(Settings):
    model: str = Field(min_length=1)
    """A model at base_url; without that, a local model's Hub id or folder, or `sim`."""
    base_url: str | None = None
    """An OpenAI-compatible endpoint."""
    key_variable: str = KEY_VARIABLE
    """The name of the environment variable that holds the endpoint's key."""
    prompt_file: str | None = None
    """Your copy of the official rules/vlm_judge.txt, for figures comparable with the paper's."""
    temperature: float | None = Field(None, ge=0)
    """Sent to the endpoint only if set."""
    reasoning_effort: str | None = None
    """Sent to the endpoint only if set."""
    max_completion_tokens: int | None = Field(None, ge=1)
    """Sent to the endpoint only if set. It includes reasoning."""
    detail: Literal["auto", "low", "high", "original"] | None = None
    """Of the images. Sent to the endpoint only if set."""
    votes: int = Field(1, ge=1, le=MAX_VOTES)
    """Ask this often about each video. An item without a majority is unjudgeable."""
    timeout: float = Field(600, gt=0)
    """Seconds to wait for one reply."""
    retries: int = Field(4, ge=0, le=10)
    """How often to ask again. At most two of these follow unusable replies, which are paid for."""
    concurrency: int = Field(4, ge=1, le=512)
    """Videos being judged at once, per process."""
    device: str | None = None
    """Where a local judge runs, such as cuda:1. By default the GPU, if there is one."""
    cache: str | None = None
    """A folder of answers to share with other commands. By default each --out has its own."""

    @field_validator("key_variable")
    @classmethod
    def _a_name_and_not_the_key(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):  # the message must not quote a key
            raise ValueError("this is a variable's name, such as GEMINI_API_KEY, not its value.")
        return name

    @model_validator(mode="after")
    def _a_prompt_file_needs_an_endpoint(self) -> Self:
        if self.prompt_file and not self.base_url:
            raise ValueError(
                "prompt_file is for a judge at a base_url: no other writes the JSON that it asks "
                "for. Serve the model, or remove prompt_file."
            )
        return self


class JudgeSettings(Limits, JudgeChoice):
    @property
    def is_local(self) -> bool:
        """Whether it names a model whose weights this process would load."""
        return not self.base_url and (self.model.count("/") == 1 or Path(self.model).is_dir())

    def open(self) -> Judge:
        return self.hosted() or LocalJudge(self.identity().model, device=self.device)

    def identity(self) -> Identity:
        """That of the judge that `open` gives, with no weights loaded."""
        if hosted := self.hosted():
            return hosted.identity
        if not self.is_local:
            raise InputError(
                f"The judge {self.model} is neither a folder nor a Hub id. For a hosted model, "
                "give its base URL too, such as https://api.openai.com/v1."
            )
        return local_identity(self.model)

    def check(self) -> None:
        """That the judge can be reached, at no cost and with no weights loaded."""
        if self.base_url:
            self.chat().check()
        else:
            check_local(self.identity().model)

    @property
    def options(self) -> dict[str, Any]:
        """Those of the model that are set."""
        names = {"temperature", "reasoning_effort", "max_completion_tokens"}
        return self.model_dump(include=names, exclude_none=True)

    def chat(self) -> "ChatClient":
        from labinstruct.llm.chat import ChatClient

        url = self.base_url or ""
        return ChatClient(self.model, url, self.timeout, self.retries, self.key_variable)

    def hosted(self) -> "ApiJudge | None":
        if not self.base_url:
            return None
        from labinstruct.reward.judges.api import ApiJudge  # openai is slow to import

        return ApiJudge(
            self.model,
            self.base_url,
            detail=self.detail,
            prompt_file=self.prompt_file,
            timeout=self.timeout,
            retries=self.retries,
            key_variable=self.key_variable,
            **self.options,
        )

    def cache_folder(self, out: Path) -> Path:
        return Path(self.cache).expanduser() if self.cache else out / CACHE

    def evaluator(self, judge: Judge, out: Path, processes: int = 1) -> Evaluator:
        """For the judge that `open` gave, keeping its books in `out`."""
        meter = Meter(self, out / LEDGER, processes)
        if isinstance(judge, Metered):
            judge.report_to(meter)
        if self.cache:
            require_writable(self.cache_folder(out))
        return Evaluator(judge, self.concurrency, self.votes, self.cache_folder(out), meter)
