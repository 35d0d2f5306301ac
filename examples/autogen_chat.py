"""Four AutoGen agents in a group chat. Start `kvcomm serve`, and install autogen-agentchat and autogen-ext[openai].

python examples/autogen_chat.py [BASE_URL [TASK_FILE]]
"""

import asyncio
import os
import sys
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient

os.environ["AUTOGEN_DISABLE_RUNTIME_TRACING"] = os.environ["OTEL_SDK_DISABLED"] = "true"
ROLES = {
    "planner": "You plan the team's work. Say briefly what the task needs.",
    "analyst": "You pick out the facts that matter for the task.",
    "critic": "You look for mistakes in what your colleagues have said.",
    "writer": "You write the team's answer, in a few clear sentences.",
}
TIMETABLE = " ".join(f"Ferry {number} leaves from pier {number % 4} at {number + 5} o'clock." for number in range(12))


async def main(url="http://127.0.0.1:8000/v1", task_file=None):
    abilities = dict.fromkeys(("vision", "function_calling", "json_output", "structured_output"), False)
    client = OpenAIChatCompletionClient(
        base_url=url,
        api_key="unused",
        model=os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        model_info={**abilities, "family": "unknown"},
        temperature=0,
        max_tokens=48,
    )
    agents = [AssistantAgent(name, client, system_message=role) for name, role in ROLES.items()]
    task = Path(task_file).read_text("utf-8") if task_file else f"{TIMETABLE}\nWhich ferries leave from pier 2?"
    result = await RoundRobinGroupChat(agents, max_turns=2 * len(agents)).run(task=task)
    for message in result.messages[1:]:
        print(f"{message.source}, after {message.models_usage.prompt_tokens} tokens: {message.content!r}")
    await client.close()


asyncio.run(main(*sys.argv[1:]))
