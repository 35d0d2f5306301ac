"""What drafts cost where none is accepted: the same seeded replies, sampled so hot that no guess holds.

python scripts/draft_cost.py [ROUNDS]
"""

import copy
import sys
from statistics import median

from kvcomm import LLMChat

messages = [{"role": "user", "content": " ".join(f"Ferry {n} leaves from pier {n % 4}." for n in range(60))}]
plain = LLMChat("HuggingFaceTB/SmolLM2-135M-Instruct", policy="prefix", config={"drafts": False})
drafting = LLMChat(copy.copy(plain.model), plain.tokenizer, policy="prefix")
ratios, tokens, steps = [], 0, 0
for seed in range(int(sys.argv[1]) if sys.argv[1:] else 20):
    order = (plain, drafting) if seed % 2 else (drafting, plain)
    replies = {llm: llm.generate(messages, max_new_tokens=64, temperature=3, seed=seed) for llm in order}
    without, with_drafts = (replies[llm].elapsed - replies[llm].ttft for llm in (plain, drafting))
    ratios.append(with_drafts / without)
    tokens, steps = tokens + len(replies[drafting].token_ids) - 1, steps + replies[drafting].steps
print(f"{tokens / steps:.3f} tokens a step; with drafts, decoding took {median(ratios):.3f} times as long")
