"""Choosing the next token."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from kvcomm.errors import InvalidRequest
from kvcomm.prompt.tokens import Tokens


@dataclass(frozen=True)
class Sampling:
    """How a reply is decoded."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()

    @classmethod
    def of(cls, stop: Any = None, **options: Any) -> "Sampling":
        """From a call's keywords, where None means the default and `stop` may be one string."""
        stops = tuple(stop) if isinstance(stop, list | tuple | set) else () if stop is None else (stop,)
        return cls(stop=stops, **{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        limit, seed = self.max_new_tokens, self.seed
        for name, valid, wanted in (
            ("max_new_tokens", isinstance(limit, Integral) and limit >= 1, "a whole number from 1 up"),
            ("temperature", isinstance(self.temperature, Real) and 0 <= self.temperature < inf, "0 or more"),
            ("top_p", isinstance(self.top_p, Real) and 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", seed is None or (isinstance(seed, Integral) and abs(seed) < 1 << 63), "a 64-bit whole number"),
            ("stop", all(isinstance(stop, str) and stop for stop in self.stop), "strings that aren't empty"),
        ):
            if not valid:
                raise InvalidRequest(f"{name} must be {wanted}, got {getattr(self, name)!r:.60}")


@dataclass(frozen=True)
class Steering:
    """What the server's API adds to `Sampling`, checked there."""

    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_k: int = 0
    ignore_eos: bool = False  # no end token is ever chosen
    logprobs: int | None = None  # how many of the likeliest tokens to score beside each that is chosen


class Scored(NamedTuple):
    """A chosen token and the likeliest, with the model's own log probabilities, before any steering."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


def end_tokens(model: Any) -> frozenset[int]:
    """Those that the checkpoint names."""
    ends = model.generation_config.eos_token_id
    return frozenset(ends if isinstance(ends, list | tuple) else [] if ends is None else [ends])


class Sampler:
    """One call's choices. It has its own random state, so that other calls can't change a seeded reply."""

    def __init__(self, sampling: Sampling, model: Any, tokenizer: Any, steering: Steering | None = None) -> None:
        steering = steering or Steering()
        defaults = model.generation_config
        self.end_tokens = end_tokens(model) or frozenset([tokenizer.eos_token_id])
        self._sampling, self._steering = sampling, steering
        self.scores: list[Scored] = []  # if they are wanted: one for each token so far
        self._chosen = Counter[int]()
        self._bias = {**steering.logit_bias, **dict.fromkeys(self.end_tokens if steering.ignore_eos else (), -inf)}
        # Stock greedy decoding applies the checkpoint's penalty too.
        penalty = float(defaults.repetition_penalty or 1)
        self._penalty: Any = RepetitionPenaltyLogitsProcessor(penalty) if penalty != 1 else None
        self._nucleus: Any = TopPLogitsWarper(sampling.top_p) if sampling.top_p < 1 else None
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if sampling.seed is None else int(sampling.seed))

    def __call__(self, logits: Tensor, seen: Tokens) -> int:
        """Choose from `logits`, [vocabulary], the token that follows `seen`."""
        token = self._choose(self._steered(logits)[None], seen)
        if self._steering.presence_penalty or self._steering.frequency_penalty:
            self._chosen[token] += 1
        if self._steering.logprobs is not None:
            logprobs = logits.log_softmax(-1)
            values, tokens = logprobs.topk(self._steering.logprobs)
            self.scores.append(
                Scored(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))
            )
        return token

    def _steered(self, logits: Tensor) -> Tensor:
        steering, bias = self._steering, {token: each for token, each in self._bias.items() if token < len(logits)}
        for token, count in self._chosen.items():
            bias[token] = bias.get(token, 0) - steering.presence_penalty - count * steering.frequency_penalty
        if not bias:
            return logits
        return logits.index_add(
            0, torch.tensor(list(bias), device=logits.device), logits.new_tensor(list(bias.values()))
        )

    def _choose(self, scores: Tensor, seen: Tokens) -> int:
        if self._penalty:
            scores = self._penalty(torch.tensor(seen, device=scores.device)[None], scores)
        if self._sampling.temperature == 0:
            return int(scores.argmax())
        # In fp64 and from the maximum, so that no small temperature overflows.
        scores = (scores - scores.max()).cpu().double() / self._sampling.temperature
        if self._steering.top_k:
            scores = TopKLogitsWarper(self._steering.top_k)(None, scores)
        if self._nucleus:
            scores = self._nucleus(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
