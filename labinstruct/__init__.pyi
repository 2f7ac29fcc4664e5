from .data.folder import load_tasks as load_tasks
from .data.task import Task as Task
from .errors import InputError as InputError
from .errors import RunStopped as RunStopped
from .reward.checklist_reward import ChecklistReward as ChecklistReward
from .reward.checklist_reward import Rewards as Rewards
from .reward.judges.api import ApiJudge as ApiJudge
from .reward.judges.local import LocalJudge as LocalJudge
