"""CrewAI."""

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool
from task import CALLED, CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status

llm = LLM(MODEL, provider="openai", base_url=URL, api_key="unused")
status = tool("ferry_status", result_as_answer=True)(ferry_status)
clerk = Agent(role="clerk", goal="Answer travellers.", backstory=CLERK, llm=llm, tools=[status])
judge = Agent(role="judge", goal="Give a verdict.", backstory=JUDGE, llm=llm)
tasks = [
    Task(description=QUESTION, expected_output="The ferry's status.", agent=clerk),
    Task(description=QUESTION, expected_output="A verdict.", agent=judge, output_pydantic=Verdict),
]
crew = Crew(agents=[clerk, judge], tasks=tasks)
while not CALLED:
    result = crew.copy().kickoff()
print(repr(result.pydantic))
