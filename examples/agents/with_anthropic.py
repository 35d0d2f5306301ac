"""Anthropic's own client."""

from anthropic import Anthropic, beta_tool
from task import CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status, for_judge

messages = Anthropic(base_url=URL.removesuffix("/v1"), api_key="unused").messages


def call(system, text):
    return {"model": MODEL, "max_tokens": 512, "system": system, "messages": [{"role": "user", "content": text}]}


asked = messages.create(**call(CLERK, QUESTION), tools=[beta_tool(ferry_status).to_dict()], tool_choice={"type": "any"})
answer = ferry_status(**asked.content[0].input)
print(repr(messages.parse(**call(JUDGE, for_judge(answer)), output_format=Verdict).parsed_output))
