"""Two agents through OpenAI's own client. Start `kvcomm serve` first.

python examples/openai_client.py [BASE_URL]
"""

import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1", api_key="unused")
model = client.models.list().data[0].id
timetable = " ".join(f"Ferry {number} leaves from pier {number % 4} at {number + 5} o'clock." for number in range(12))


def ask(system, user):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    response = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=32)
    usage, text = response.usage, response.choices[0].message.content
    print(f"{usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} tokens cached: {text!r}")
    return text


draft = ask("You answer questions.", f"{timetable}\nWhen does ferry 3 leave?")
ask("You check answers.", f"{timetable}\nWhen does ferry 3 leave?\nA colleague says: {draft}\nIs that right?")
