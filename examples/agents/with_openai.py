"""OpenAI's own client, on the Responses API."""

import json

from openai import OpenAI, pydantic_function_tool
from pydantic import create_model
from task import CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status, for_judge

responses = OpenAI(base_url=URL, api_key="unused").responses
tool = pydantic_function_tool(create_model("ferry_status", ferry=int), description="Tell whether a ferry is on time.")
asked = responses.parse(model=MODEL, instructions=CLERK, input=QUESTION, tools=[tool], tool_choice="required")
answer = ferry_status(**json.loads(asked.output[0].arguments))
print(
    repr(responses.parse(model=MODEL, instructions=JUDGE, input=for_judge(answer), text_format=Verdict).output_parsed)
)
