"""AutoGen. It asks to be told what a model that it doesn't know can do."""

import asyncio

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import StructuredMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from task import CALLED, CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status

abilities = {"vision": False, "function_calling": True, "json_output": True, "structured_output": True}
client = OpenAIChatCompletionClient(
    base_url=URL, api_key="unused", model=MODEL, model_info={**abilities, "family": "unknown"}
)
clerk = AssistantAgent("clerk", client, system_message=CLERK, tools=[ferry_status])
judge = AssistantAgent("judge", client, system_message=JUDGE, output_content_type=Verdict)
team = RoundRobinGroupChat([clerk, judge], max_turns=2, custom_message_types=[StructuredMessage[Verdict]])


async def main():
    while not CALLED:
        await team.reset()
        result = await team.run(task=QUESTION)
    print(repr(result.messages[-1].content))


asyncio.run(main())
