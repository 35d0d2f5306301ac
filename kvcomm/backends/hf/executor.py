"""The one piece of code that runs the model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcomm.backends.hf.capture import AttentionCapture, Probed
from kvcomm.backends.hf.configs import context_length
from kvcomm.backends.hf.sampling import end_tokens
from kvcomm.backends.hf.sequence import OwnCacheSequence, Sequence
from kvcomm.backends.hf.variants import Variant, Variants
from kvcomm.cache.assemble import Reuse
from kvcomm.cache.layout import KV
from kvcomm.cache.pool import Allocation
from kvcomm.errors import ModelError
from kvcomm.prompt.tokens import Tokens
from kvcomm.steps import step


class Interrupted(Exception):
    """A pass gave way to other work. Running it again from its start repairs what it wrote."""


class Executor:
    """Runs the stock model over the positions that storage didn't supply. All logits are in fp32."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval() if isinstance(model, torch.nn.Module) else model
        self.variants = Variants(model)
        self.findings = self.variants.findings
        self.layout = self.findings.layout  # that of a variant may have other rotations
        self.context_length = context_length(model.config)
        self.end_tokens = end_tokens(model)
        self._gives_way: Callable[[], bool] | None = None

    @contextmanager
    def giving_way(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Meanwhile, a pass asks at each layer, and is `Interrupted` once that is `wanted`."""
        self._gives_way = wanted
        try:
            yield
        finally:
            self._gives_way = None

    def open(self, room: int, variant: Variant, buffer: KV | Allocation | None = None) -> Sequence:
        """An empty sequence that can hold `room` tokens: in a `buffer` of that size, or a borrowed or a new one."""
        if not variant.layout.layers:
            return OwnCacheSequence(variant, room, self.findings.resumes)
        return (
            Sequence.borrowing(variant, buffer) if isinstance(buffer, Allocation) else Sequence(variant, room, buffer)
        )

    def prefill(
        self, sequence: Sequence, tokens: Tokens, stored: Iterable[Reuse], computed: Tokens, edges: Iterable[int] = ()
    ) -> Tensor:
        """Assemble `stored`, and compute the ascending positions `computed`. Returns logits, [vocabulary]."""
        return self._until(sequence).prefill(tokens, stored, computed, edges)

    def extend(self, sequence: Sequence, tokens: Tokens) -> Tensor:
        """Append `tokens` in one pass. Returns the logits after the last, [vocabulary]."""
        return self._until(sequence).run(tokens, np.arange(sequence.length, sequence.length + len(tokens)))[-1]

    def follow(self, sequence: Sequence, tokens: Tokens, start: int) -> Tensor:
        """Write `tokens` from position `start` on, over whatever was there. Returns logits, [tokens, vocabulary]."""
        return self._until(sequence).run(tokens, np.arange(start, start + len(tokens)), keep=len(tokens))

    def step(self, sequences: list[Sequence], tokens: list[int]) -> list[Tensor | BaseException]:
        """Append one token to each sequence, in one pass for each variant.

        One that fails gets its error in place of logits, and harms no other.
        """
        next_tokens = dict(zip(sequences, tokens, strict=True))
        batches: dict[Variant, dict[Sequence, int]] = defaultdict(dict)
        for sequence, token in next_tokens.items():
            if sequence.variant.forward.batches and sequence.length < sequence.variant.longest:
                batches[sequence.variant][sequence] = token
        results: dict[Sequence, Tensor | BaseException] = {}
        for variant, batch in batches.items():
            if len(batch) > 1 or variant.forward.batches_one:
                with suppress(BaseException):  # alone, each finds out whose fault it was
                    results.update(zip(batch, _step_together(variant, batch), strict=True))
        for sequence, token in next_tokens.items():
            if sequence not in results:
                try:
                    results[sequence] = self.extend(sequence, np.array([token], dtype=np.int64))
                except BaseException as error:
                    results[sequence] = error
        return [results[sequence] for sequence in sequences]

    def probe_kv(self, sequence: Sequence, tokens: Tokens, positions: Tokens, layer: int) -> None:
        """Run `tokens` at `positions` only until the buffer has their KV up to and with `layer`."""
        with step("probe"), suppress(Probed):
            self._until(sequence, layer).run(tokens, positions)

    def probe_attention(self, sequence: Sequence, tokens: Tokens, positions: Tokens, watch: AttentionCapture) -> Tensor:
        """The attention that `watch` asks for, [its layers, KV heads, positions], on the CPU.

        A model whose attention can't be read is taken to attend evenly.
        """
        if sequence.variant.forward.attention.readable:
            with step("probe"), suppress(Probed):
                self._until(sequence).run(tokens, positions, watch=watch)
        if not watch.paid:
            keys = int(positions[-1]) + 1
            return torch.full((len(watch.layers), 1, keys), 1 / keys)
        paid = [watch.paid[layer].cpu() for layer in watch.layers]
        return torch.stack(paid if len({each.shape for each in paid}) == 1 else [each.mean(0)[None] for each in paid])

    def _until(self, sequence: Sequence, last_layer: int | None = None) -> Sequence:
        """Make its next pass end once `last_layer` has its KV, or when it must give way."""
        if self.model.training:
            raise ModelError("the model is in training mode, where dropout would spoil stored KV; call model.eval()")
        gives_way = self._gives_way

        def written(layer: int) -> None:
            if layer == last_layer:
                raise Probed
            if gives_way and gives_way():
                raise Interrupted

        sequence.cache.tell(written)
        sequence.ends_early = last_layer is not None
        return sequence


def _step_together(variant: Variant, batch: dict[Sequence, int]) -> Tensor:
    positions = [sequence.append(token) for sequence, token in batch.items()]
    logits = variant.forward.in_buffers([sequence.buffer for sequence in batch], list(batch.values()), positions)
    for sequence in batch:
        sequence.length += 1
    return logits
