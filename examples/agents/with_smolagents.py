"""smolagents. An agent's result is typed by its `final_answer` tool."""

from smolagents import FinalAnswerTool, OpenAIModel, ToolCallingAgent, tool
from task import CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status, for_judge


class GiveVerdict(FinalAnswerTool):
    inputs = {"answer": {**Verdict.model_json_schema(), "description": "The verdict."}}  # noqa: RUF012

    def forward(self, answer):
        return Verdict(**answer)


model = OpenAIModel(MODEL, api_base=URL, api_key="unused")
clerk = ToolCallingAgent([tool(ferry_status)], model, instructions=CLERK, max_steps=2, verbosity_level=-1)
judge = ToolCallingAgent([GiveVerdict()], model, instructions=JUDGE, verbosity_level=-1)
print(repr(judge.run(for_judge(clerk.run(QUESTION)))))
