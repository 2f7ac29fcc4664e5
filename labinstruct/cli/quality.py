"""The flags that add judge-free measures of the videos to `score` and `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import tyro

from labinstruct.analysis.quality.meter import DEFAULT_ENCODER, QualityMeter
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.report.document import Document
from labinstruct.report.quality_table import with_quality


@dataclass(frozen=True)
class Quality:
    quality: bool = False
    """Also measure the videos without a judge: consistency with the first frame, flicker and
    motion. The measures are cached in each evaluation's folder."""
    quality_encoder: str = DEFAULT_ENCODER
    """The DINOv2 model that measures consistency, as a Hub id or a folder."""

    def added_to(self, document: Document, results: Sequence[EvalResult]) -> Document:
        if self.quality:
            return with_quality(document, results, QualityMeter(self.quality_encoder))
        if self.quality_encoder != DEFAULT_ENCODER:
            raise InputError("--quality-encoder has an effect only with --quality. Pass both.")
        return document


QualityFlags: TypeAlias = Annotated[Quality, tyro.conf.arg(name="")]
