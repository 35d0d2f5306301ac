"""LangGraph."""

from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from task import CLERK, JUDGE, MODEL, QUESTION, URL, Verdict, ferry_status, for_judge

llm = ChatOpenAI(base_url=URL, api_key="unused", model=MODEL)


def clerk(state):
    return {
        "messages": [llm.bind_tools([ferry_status], tool_choice="any").invoke([("system", CLERK), *state["messages"]])]
    }


def judge(state):
    messages = [("system", JUDGE), ("user", for_judge(state["messages"][-1].text))]
    print(repr(llm.with_structured_output(Verdict).invoke(messages)))


graph = StateGraph(MessagesState).add_sequence([clerk, ("tools", ToolNode([ferry_status])), judge])
graph.set_entry_point("clerk").compile().invoke({"messages": [("user", QUESTION)]})
