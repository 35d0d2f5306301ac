"""LlamaIndex. It asks to be told what a model that it doesn't know can do."""

import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import FunctionTool
from llama_index.llms.openai_like import OpenAILike
from task import CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status, for_judge

llm = OpenAILike(model=MODEL, api_base=URL, api_key="unused", is_chat_model=True, is_function_calling_model=True)
status = FunctionTool.from_defaults(ferry_status, return_direct=True)
clerk = FunctionAgent(llm=llm, system_prompt=CLERK, tools=[status], initial_tool_choice="ferry_status")


async def main():
    messages = [ChatMessage(JUDGE, role="system"), ChatMessage(for_judge(await clerk.run(QUESTION)))]
    print(repr((await llm.as_structured_llm(Verdict).achat(messages)).raw))


asyncio.run(main())
