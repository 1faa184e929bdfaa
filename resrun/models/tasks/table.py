"""The tasks, by their names in model files."""

from resrun.models.tasks.sigmoid import BINARY, MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL

TASKS = {task.name: task for task in (SINGLE_LABEL, BINARY, MULTI_LABEL)}
