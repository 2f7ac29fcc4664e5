from .run import TrainResult as TrainResult
from .run import train as train
