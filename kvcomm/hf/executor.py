"""The one piece of code that runs the model."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcomm.errors import ModelError
from kvcomm.hf.attention import PartialAttention
from kvcomm.hf.caches import BufferCache, cache_argument
from kvcomm.hf.loading import context_length
from kvcomm.hf.probe import probe_layout
from kvcomm.hf.sampling import end_tokens
from kvcomm.hf.watching import Probed, Watch
from kvcomm.kv.assembly import Reuse, assemble
from kvcomm.kv.layout import KV, KVLayout
from kvcomm.kv.segment import Match
from kvcomm.prompt.tokens import Tokens


class Interrupted(Exception):
    """A pass gave way to other work. Running it again from its start repairs what it wrote."""


class Sequence:
    """One call's KV. The buffer has room for the whole reply, and its first `length` tokens are filled."""

    def __init__(self, layout: KVLayout, room: int) -> None:
        self.layout = layout
        self.buffer: KV = layout.allocate(room)
        self.nbytes = layout.nbytes(room)
        self.length = 0
        self.cache = BufferCache(self.buffer)
        self._placed: dict[Match, Reuse] = {}

    def place(self, stored: Iterable[Reuse]) -> None:
        """Assemble stored KV. What a probe had placed isn't assembled twice."""
        new = {reuse.match: reuse for reuse in stored if self._placed.get(reuse.match) != reuse}
        assemble(self.layout, self.buffer, new.values())
        self._placed.update(new)

    def release(self) -> None:
        """Let go of the segments that were placed."""
        self._placed.clear()


class Executor:
    """Runs the stock model over the positions that storage didn't supply. All logits are in fp32."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval() if isinstance(model, torch.nn.Module) else model
        self.layout = probe_layout(model)
        self.context_length = context_length(model.config)
        self.end_tokens = end_tokens(model)
        self.gives_way: Callable[[], bool] | None = None  # while set, a pass asks at each layer whether to stop
        self._attention = PartialAttention(model, self.layout)
        self._cache_argument = cache_argument(model)
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._device = model.device

    def open(self, room: int) -> Sequence:
        """An empty sequence that can hold `room` tokens."""
        if self.model.training:
            raise ModelError("the model is in training mode, where dropout would spoil stored KV; call model.eval()")
        return Sequence(self.layout, room)

    def prefill(self, sequence: Sequence, tokens: Tokens, stored: Iterable[Reuse], computed: Tokens) -> Tensor:
        """Assemble `stored`, and compute the ascending positions `computed`. Returns logits, [vocabulary]."""
        sequence.place(stored)
        logits = self._forward(sequence, tokens[computed], computed)[-1]
        sequence.release()
        return logits

    def extend(self, sequence: Sequence, tokens: Tokens) -> Tensor:
        """Append `tokens` in one pass. Returns the logits after the last, [vocabulary]."""
        return self._forward(sequence, tokens, np.arange(sequence.length, sequence.length + len(tokens)))[-1]

    def follow(self, sequence: Sequence, tokens: Tokens, start: int) -> Tensor:
        """Write `tokens` from position `start` on, over whatever was there. Returns logits, [tokens, vocabulary]."""
        return self._forward(sequence, tokens, np.arange(start, start + len(tokens)), keep=len(tokens))

    def step(self, sequences: list[Sequence], tokens: list[int]) -> list[Tensor | BaseException]:
        """Append one token to each sequence. One that fails gets its error in place of logits, and harms no other."""
        results: list[Tensor | BaseException] = []
        for sequence, token in zip(sequences, tokens, strict=True):
            try:
                results.append(self.extend(sequence, np.array([token], dtype=np.int64)))
            except BaseException as error:
                results.append(error)
        return results

    def probe_kv(self, sequence: Sequence, tokens: Tokens, positions: Tokens, layer: int) -> None:
        """Run `tokens` at `positions` only until the buffer has their KV up to and with `layer`."""
        with suppress(Probed):
            self._forward(sequence, tokens, positions, last_layer=layer)

    def probe_attention(self, sequence: Sequence, tokens: Tokens, positions: Tokens, watch: Watch) -> Tensor:
        """The attention that `watch` asks for, [its layers, KV heads, positions], on the CPU.

        A model whose attention can't be read is taken to attend evenly.
        """
        if self._attention.readable:
            with suppress(Probed):
                self._forward(sequence, tokens, positions, watch=watch)
        if not watch.paid:
            keys = int(positions[-1]) + 1
            return torch.full((len(watch.layers), 1, keys), 1 / keys)
        paid = [watch.paid[layer].cpu() for layer in watch.layers]
        return torch.stack(paid if len({each.shape for each in paid}) == 1 else [each.mean(0)[None] for each in paid])

    @torch.inference_mode()
    def _forward(
        self,
        sequence: Sequence,
        tokens: Tokens,
        positions: Tokens,
        keep: int = 1,
        last_layer: int | None = None,
        watch: Watch | None = None,
    ) -> Tensor:
        """Returns the logits after the last `keep` tokens."""
        gives_way = self.gives_way

        def written(layer: int) -> None:
            if layer == last_layer:
                raise Probed
            if gives_way and gives_way():
                raise Interrupted

        start, end = int(positions[0]), int(positions[-1]) + 1
        position_ids = torch.tensor(positions, device=self._device)[None]
        scattered = len(positions) < end - start
        sequence.cache.aim(start, end, position_ids[0] if scattered else None, written)
        # A whole prompt and a single token need no mask, and take the same kernels as in stock generation.
        partial = watch or scattered or (start > 0 and len(positions) > 1 and self._attention.tiled)
        with ExitStack() as stack:
            arguments = stack.enter_context(self._attention.for_pass(positions, position_ids, watch)) if partial else {}
            output = self.model(
                input_ids=torch.tensor(tokens, device=self._device)[None],
                position_ids=position_ids,
                use_cache=True,
                **{self._cache_argument: sequence.cache},
                **({"logits_to_keep": keep} if self._trims_logits else {}),
                **arguments,
            )
        sequence.length = end
        logits: Tensor = output.logits[0, -keep:].float()
        return logits
