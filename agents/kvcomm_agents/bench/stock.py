"""The baseline: stock transformers, with nothing cached between calls."""

from time import perf_counter
from typing import Any

from kvcomm.prompt.messages import Messages


class _Clock:
    """A streamer for `generate`, which puts the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        pass


def time_stock(model: Any, tokenizer: Any, messages: Messages, max_new_tokens: int = 1) -> list[float]:
    """The seconds from the call, tokenising included, to each token of a greedy reply."""
    started, clock = perf_counter(), _Clock()
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model.generate(
        input_ids=inputs["input_ids"].to(model.device),
        attention_mask=inputs["attention_mask"].to(model.device),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        streamer=clock,
    )
    return [time - started for time in clock.times[1:]]
