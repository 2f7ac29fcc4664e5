"""Fine-tune a LoRA adapter. `train` and `TrainResult` are public, and the modules are internal."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
