"""Time a long prefill alone and beside a running stream, and that stream's longest gap meanwhile.

It uses only the public interface, so it runs on any release: python scripts/stream_gap.py [TOKENS] [REPEATS]
"""

import random
import sys
import threading
from itertools import pairwise
from statistics import median
from time import perf_counter, sleep

from kvcomm import LLMChat

TOKENS, REPEATS = map(int, [*sys.argv[1:], *("4000", "3")[len(sys.argv) - 1 :]])
WORDS = ["the", "of", "and", "river", "town", "light", "stone", "water", "people", "house", "green", "long", "road"]

llm = LLMChat("HuggingFaceTB/SmolLM2-135M-Instruct", policy="prefix")
llm.model.generation_config.eos_token_id = 10**6  # so that the stream never ends by itself


def prefill(seed):
    """When it began, and how long its first token took. Nothing is kept."""
    messages = [{"role": "user", "content": " ".join(random.Random(seed).choices(WORDS, k=TOKENS - 30))}]
    started, request = perf_counter(), llm.request()
    reply = llm.generate(messages, max_new_tokens=1, request=request)
    llm.engine.discard_request(request)
    return started, reply.ttft


def beside_a_stream(seed):
    times = []
    with llm.stream(
        [{"role": "user", "content": "Tell a story."}], max_new_tokens=2000, temperature=1, seed=0
    ) as stream:
        threading.Thread(target=lambda: times.extend(perf_counter() for _ in stream)).start()
        sleep(3)
        started, seconds = prefill(seed)
        sleep(1)
    step = median(later - earlier for earlier, later in pairwise(times) if later < started)
    gaps = [later - earlier for earlier, later in pairwise(times) if later > started]
    return seconds, step * sum(started < time < started + seconds for time in times), max(gaps)


prefill("warm-up")
for repeat in range(REPEATS):
    alone, (shared, decoding, gap) = prefill(repeat)[1], beside_a_stream(repeat)
    print(f"alone {alone:.2f} s; beside a stream {shared:.2f} s, with {decoding:.2f} s of decoding", end="; ")
    print(f"longest gap {gap:.2f} s, {gap / shared:.1%} of it", flush=True)
