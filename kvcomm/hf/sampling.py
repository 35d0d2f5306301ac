"""Choosing the next token."""

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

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


def end_tokens(model: Any) -> frozenset[int]:
    """Those that the checkpoint names."""
    ends = model.generation_config.eos_token_id
    return frozenset(ends if isinstance(ends, list | tuple) else [] if ends is None else [ends])


class Sampler:
    """One call's choices. It has its own random state, so that other calls can't change a seeded reply."""

    def __init__(self, sampling: Sampling, model: Any, tokenizer: Any) -> None:
        defaults = model.generation_config
        self.end_tokens = end_tokens(model) or frozenset([tokenizer.eos_token_id])
        self._sampling = sampling
        # Stock greedy decoding applies the checkpoint's penalty too.
        penalty = float(defaults.repetition_penalty or 1)
        self._penalty: Any = RepetitionPenaltyLogitsProcessor(penalty) if penalty != 1 else None
        self._nucleus: Any = TopPLogitsWarper(sampling.top_p) if sampling.top_p < 1 else None
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if sampling.seed is None else int(sampling.seed))

    def __call__(self, logits: Tensor, seen: Tokens) -> int:
        """Choose from `logits`, [vocabulary], the token that follows `seen`."""
        scores = logits[None]
        if self._penalty:
            scores = self._penalty(torch.tensor(seen, device=scores.device)[None], scores)
        if self._sampling.temperature == 0:
            return int(scores.argmax())
        # In fp64 and from the maximum, so that no small temperature overflows.
        scores = (scores - scores.max()).cpu().double() / self._sampling.temperature
        if self._nucleus:
            scores = self._nucleus(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
