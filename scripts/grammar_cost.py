"""Whether SmolLM2's replies keep to the tests' twenty schemas, and what a grammar adds to a step.

python -m scripts.grammar_cost
"""

import json
from statistics import median

import jsonschema

from kvcomm import LLMChat
from tests.schemas import SCHEMAS

llm = LLMChat("HuggingFaceTB/SmolLM2-135M-Instruct", policy="prefix", config={"drafts": False})
valid, cut, ratios = 0, 0, []
for schema in SCHEMAS.values():
    messages = [{"role": "user", "content": f"Make up a JSON value that fits this schema: {json.dumps(schema)}"}]
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    for seed in range(10):
        held = llm.generate(messages, response_format=form, temperature=1, seed=seed)
        cut += held.finish_reason == "length"
        if held.finish_reason == "stop":
            jsonschema.validate(json.loads(held.content), schema, format_checker=jsonschema.FormatChecker())
            valid += 1
        if seed % 2 and held.steps > 4:
            free = llm.generate(messages, temperature=1, seed=seed, max_new_tokens=len(held.token_ids))
            if free.steps == held.steps:
                ratios.append((held.elapsed - held.ttft) / (free.elapsed - free.ttft))
print(f"{valid} valid and {cut} cut off; a step took {median(ratios):.3f} times as long, over {len(ratios)} pairs")
