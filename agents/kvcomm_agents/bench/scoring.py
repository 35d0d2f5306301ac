"""Calls that are scored against the reference. They are the usual calls until their first token is out."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any, Unpack

import torch
from torch import Tensor

from kvcomm import LLMChat
from kvcomm.backends.hf.divergence import KL_TOKENS, kl_divergence
from kvcomm.backends.hf.executor import Executor
from kvcomm.backends.hf.sampling import Sampler, Sampling
from kvcomm.backends.hf.sequence import Sequence
from kvcomm.chat import CallOptions
from kvcomm.engine.call import GenerateCall, ReplayCall
from kvcomm.outputs import Reply
from kvcomm.prompt.messages import Messages
from kvcomm.prompt.reply import ReplyText
from kvcomm.prompt.tokens import Tokens
from kvcomm_agents.bench.reference import Reference


@dataclass(frozen=True)
class Score:
    """Means over the first tokens of the reference's reply."""

    kl: float
    same_top_token: float

    @classmethod
    def of(cls, reference: Reference, logits: Tensor) -> "Score":
        judged = logits[: len(reference.logits)]
        same = judged.argmax(-1) == reference.logits.argmax(-1)
        return cls(float(kl_divergence(reference.logits, judged).mean()), float(same.float().mean()))


def generate_along(
    llm: LLMChat, messages: Messages, draft: Tokens, max_new_tokens: int, **options: Unpack[CallOptions]
) -> tuple[Reply, Tensor]:
    """What greedy `llm.generate` returns, and the logits before each token of `draft`, were that the reply."""
    order, sampler = llm._order(perf_counter(), messages, **options), Sampler(Sampling(), llm.model, llm.tokenizer)
    length = llm.engine._executor.context_length
    call = _Drafted(draft, order, max_new_tokens, length, sampler, ReplyText(llm._codec.backend, ()))
    return llm._run(call), torch.cat(call.logits)


def replay_along(
    llm: LLMChat, messages: Messages, reply: str, draft: Tokens, **options: Unpack[CallOptions]
) -> tuple[Reply, Tensor]:
    """The same for `llm.replay`, with the first tokens of `draft`."""
    tokens = llm._codec.encode_text(reply)
    call = _Replayed(draft[:KL_TOKENS], llm._order(perf_counter(), messages, **options), reply, tokens)
    return llm._run(call), torch.cat(call.logits)


def _along(executor: Executor, sequence: Sequence, first: Tensor, draft: Tokens) -> list[Tensor]:
    """The draft's KV stays in the buffer, but the sequence still ends with the prompt."""
    length = sequence.length
    later = executor.follow(sequence, draft[:-1], length) if len(draft) > 1 else first[None][:0]
    sequence.length = length
    return [first[None], later]


class _Drafted(GenerateCall):
    """For as long as the reply is the draft, the pass over the draft has done its decoding steps already."""

    def __init__(self, draft: Tokens, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._draft = draft
        self.logits: list[Tensor] = []

    def advance(self, executor: Executor, sequence: Sequence, logits: Tensor) -> bool:
        going = super().advance(executor, sequence, logits)
        if not self.logits:
            self.logits = _along(executor, sequence, logits, self._draft)
            for token, after in zip(self._draft, self.logits[1], strict=False):
                if not going or self.tokens[sequence.length] != token:
                    break
                sequence.length += 1
                going = super().advance(executor, sequence, after)
        return going


class _Replayed(ReplayCall):
    def __init__(self, draft: Tokens, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._draft = draft

    def advance(self, executor: Executor, sequence: Sequence, logits: Tensor) -> bool:
        self._first_token(logits)
        self.logits = _along(executor, sequence, logits, self._draft)
        return super().advance(executor, sequence, logits)
