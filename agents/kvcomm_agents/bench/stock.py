"""The baseline: stock transformers, with nothing cached between calls."""

from time import perf_counter
from typing import Any

import torch

from kvcomm.prompt.messages import Messages
from kvcomm_agents.bench.reference import Reference


class _Clock:
    """A streamer for `generate`, which puts the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        pass


def run_stock(model: Any, tokenizer: Any, messages: Messages, max_new_tokens: int = 1) -> tuple[list[float], Reference]:
    """The seconds from the call, tokenising included, to each token of a greedy reply, and that reply."""
    started, clock = perf_counter(), _Clock()
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = model.generate(
        input_ids=inputs["input_ids"].to(model.device),
        attention_mask=inputs["attention_mask"].to(model.device),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        streamer=clock,
        output_logits=True,
        return_dict_in_generate=True,
    )
    reply = output.sequences[0, inputs["input_ids"].shape[1] :].cpu().numpy()
    return [time - started for time in clock.times[1:]], Reference(reply, torch.cat(output.logits).float())
