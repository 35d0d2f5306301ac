"""A writer and a reviewer in LangGraph. Start `kvcomm serve` first, and install langgraph and langchain-openai.

python examples/langgraph_team.py [BASE_URL]
"""

import os
import sys

from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph

os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1"
model = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
llm = ChatOpenAI(base_url=url, api_key="unused", model=model, temperature=0, max_tokens=32)


def agent(system, instruction):
    def node(state):
        reply = llm.invoke([("system", system), *state["messages"], ("user", instruction)])
        usage = reply.usage_metadata
        print(f"{usage['input_token_details']['cache_read']} of {usage['input_tokens']} tokens cached: {reply.text!r}")
        return {"messages": [reply]}

    return node


graph = StateGraph(MessagesState)
graph.add_node("writer", agent("You write notices.", "Sum this up in one sentence."))
graph.add_node("reviewer", agent("You review notices.", "Is that summary right?"))
for edge in ((START, "writer"), ("writer", "reviewer"), ("reviewer", END)):
    graph.add_edge(*edge)

timetable = " ".join(f"Ferry {number} leaves from pier {number % 4} at {number + 5} o'clock." for number in range(12))
graph.compile().invoke({"messages": [("user", timetable)]})
