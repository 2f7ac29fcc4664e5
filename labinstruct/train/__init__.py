"""Fine-tune a LoRA adapter. `train` and `TrainResult` are public, and the modules are internal."""

from labinstruct.train.run import TrainResult, train

__all__ = ["TrainResult", "train"]
