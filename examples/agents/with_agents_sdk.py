"""The OpenAI Agents SDK."""

from openai import AsyncOpenAI
from task import CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status, for_judge

from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)
model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=URL, api_key="unused"))
clerk = Agent(
    "clerk",
    instructions=CLERK,
    model=model,
    tools=[function_tool(ferry_status)],
    model_settings=ModelSettings(tool_choice="required"),
    tool_use_behavior="stop_on_first_tool",
)
judge = Agent("judge", instructions=JUDGE, model=model, output_type=Verdict)
answer = Runner.run_sync(clerk, QUESTION).final_output
print(repr(Runner.run_sync(judge, for_judge(answer)).final_output))
