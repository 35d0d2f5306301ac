"""What all these examples share: a clerk calls a tool, and a judge gives a typed verdict on the same notice.

Start `kvcomm serve`, install an example's requirements, and run it: python examples/agents/NAME.py [BASE_URL]
"""

import os
import sys
from typing import Literal

from pydantic import BaseModel

URL = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1"
MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
CLERK, JUDGE = "You are a ferry clerk. Look ferries up with your tool.", "You judge whether travellers can sail."
NOTICE = " ".join(f"Ferry {number} leaves from pier {number % 4} at {number + 5} o'clock." for number in range(12))
QUESTION = f"{NOTICE}\nWhat is the status of ferry 3?"
# A model this small often answers without its tool. Where a call can't be required, the clerk is asked until it calls.
CALLED = []


class Verdict(BaseModel):
    can_sail: bool
    advice: Literal["board", "wait", "go home"]


def ferry_status(ferry: int) -> str:
    """Tell whether a ferry is on time.

    Args:
        ferry: The ferry's number.
    """
    CALLED.append(ferry)
    print(f"called: ferry_status({ferry})")
    return f"Ferry {ferry} is on time."


def for_judge(answer: object) -> str:
    return f"{QUESTION}\nThe clerk says: {answer}\nGive your verdict."
