"""Choosing the next token."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcomm.backends.base import GenerationDefaults
from kvcomm.errors import InvalidRequest
from kvcomm.prompt.tokens import Tokens


@dataclass(frozen=True)
class SamplingParams:
    """How a reply is decoded."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    # Only the server offers these, and it checks them.
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_k: int = 0
    ignore_eos: bool = False  # no end token is ever chosen
    logprobs: int | None = None  # how many of the likeliest tokens to score beside each that is chosen

    @classmethod
    def of(cls, stop: Any = None, **options: Any) -> "SamplingParams":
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


class Scored(NamedTuple):
    """A chosen token and the likeliest, with the model's own log probabilities, before any penalty or bias."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


class Sampler:
    """Chooses one call's tokens. It has its own random state, so that other calls can't change a seeded reply."""

    def __init__(self, params: SamplingParams, defaults: GenerationDefaults, eos_token: int | None) -> None:
        self.params, self._penalty = params, defaults.repetition_penalty  # stock greedy decoding applies it too
        self.end_tokens = defaults.end_tokens or frozenset([] if eos_token is None else [eos_token])
        self.scores: list[Scored] = []  # if they are wanted: one for each token so far
        self._chosen = Counter[int]()
        self._bias = {**params.logit_bias, **dict.fromkeys(self.end_tokens if params.ignore_eos else (), -inf)}
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if params.seed is None else int(params.seed))

    def __call__(self, logits: Tensor, seen: Tokens) -> int:
        """Choose from `logits`, [vocabulary], the token that follows `seen`."""
        token = self._choose(self._penalised(self._biased(logits), seen))
        if self.params.presence_penalty or self.params.frequency_penalty:
            self._chosen[token] += 1
        if self.params.logprobs is not None:
            logprobs = logits.log_softmax(-1)
            values, tokens = logprobs.topk(self.params.logprobs)
            likeliest = list(zip(tokens.tolist(), values.tolist(), strict=True))
            self.scores.append(Scored(token, float(logprobs[token]), likeliest))
        return token

    def _biased(self, logits: Tensor) -> Tensor:
        params, bias = self.params, {token: each for token, each in self._bias.items() if token < len(logits)}
        for token, count in self._chosen.items():
            bias[token] = bias.get(token, 0) - params.presence_penalty - count * params.frequency_penalty
        if not bias:
            return logits
        tokens = torch.tensor(list(bias), device=logits.device)
        return logits.index_add(0, tokens, logits.new_tensor(list(bias.values())))

    def _penalised(self, logits: Tensor, seen: Tokens) -> Tensor:
        if self._penalty == 1:
            return logits
        tokens = torch.tensor(seen[seen < len(logits)], device=logits.device)
        scores = logits[tokens]
        return logits.index_put([tokens], torch.where(scores < 0, scores * self._penalty, scores / self._penalty))

    def _choose(self, scores: Tensor) -> int:
        params = self.params
        if params.temperature == 0:
            return int(scores.argmax())
        # In fp64 and from the maximum, so that no small temperature overflows.
        scores = (scores - scores.max()).cpu().double() / params.temperature
        if params.top_k:
            scores[scores < scores.topk(min(params.top_k, len(scores))).values[-1]] = -inf
        if params.top_p < 1:
            ascending, tokens = scores.sort()
            scores[tokens[:-1][ascending.softmax(0).cumsum(0)[:-1] <= 1 - params.top_p]] = -inf
        return int(torch.multinomial(scores.softmax(0)[None], 1, generator=self._generator))
