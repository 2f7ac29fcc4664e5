"""Which judge to use, as a recipe or the flags say it."""

from pathlib import Path

from pydantic import Field

from labinstruct.errors import InputError
from labinstruct.reward.judges import Judge
from labinstruct.reward.judges.local import LocalJudge
from labinstruct.schema import Settings


class JudgeSettings(Settings):
    model: str = Field(min_length=1)
    """A model at base_url; without that, a local model's Hub id or folder, or `sim`."""
    base_url: str | None = None
    """An OpenAI-compatible endpoint. Its key comes from OPENAI_API_KEY."""
    temperature: float | None = Field(None, ge=0)
    """Sent to the endpoint only if set."""
    reasoning_effort: str | None = None
    """Sent to the endpoint only if set."""
    timeout: float = Field(600, gt=0)
    """Seconds to wait for one reply."""
    retries: int = Field(2, ge=0, le=10)
    """How often to ask again after an error or an unusable reply."""
    concurrency: int = Field(4, ge=1, le=512)
    """Videos being judged at once, per process."""
    device: str | None = None
    """Where a local judge runs, such as cuda:1. By default the GPU, if there is one."""

    def open(self) -> Judge:
        if self.base_url:
            from labinstruct.reward.judges.api import ApiJudge  # openai is slow to import

            return ApiJudge(
                self.model,
                self.base_url,
                temperature=self.temperature,
                reasoning_effort=self.reasoning_effort,
                timeout=self.timeout,
                retries=self.retries,
            )
        if self.model.count("/") != 1 and not Path(self.model).is_dir():
            raise InputError(
                f"The judge {self.model} is neither a folder nor a Hub id. For a hosted model, "
                "give its base URL too, such as https://api.openai.com/v1."
            )
        return LocalJudge(self.model, device=self.device)
