"""The tasks, one to a file."""

from kvcomm import ConfigError
from kvcomm_agents.tasks.base import Task
from kvcomm_agents.tasks.gsm8k import GSM8K
from kvcomm_agents.tasks.hotpotqa import HotpotQA
from kvcomm_agents.tasks.humaneval import HumanEval
from kvcomm_agents.tasks.mmlu import MMLU
from kvcomm_agents.tasks.own import Own
from kvcomm_agents.tasks.squad import SQuAD

TASKS: dict[str, Task] = {task.name: task for task in (GSM8K(), MMLU(), HumanEval(), HotpotQA(), SQuAD(), Own())}


def find_task(name: str) -> Task:
    if (task := TASKS.get(str(name).strip().lower())) is None:
        raise ConfigError(f"unknown task {name!r:.60}; choose from {', '.join(TASKS)}")
    return task
