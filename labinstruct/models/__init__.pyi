from .base import Clip as Clip
from .base import Family as Family
from .base import Flow as Flow
from .base import GenerationFailed as GenerationFailed
from .base import ModelSpec as ModelSpec
from .settings import GenerationParams as GenerationParams
from .settings import GenerationSettings as GenerationSettings
from .settings import LoadingSettings as LoadingSettings
