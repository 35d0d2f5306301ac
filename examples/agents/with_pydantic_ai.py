"""PydanticAI. The clerk's answer is its tool's result."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from task import CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status, for_judge

model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=URL, api_key="unused"))
clerk, judge = (
    Agent(model, instructions=CLERK, output_type=ferry_status),
    Agent(model, instructions=JUDGE, output_type=Verdict),
)
print(repr(judge.run_sync(for_judge(clerk.run_sync(QUESTION).output)).output))
