"""The one piece of code that runs the model."""

import inspect
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcomm.errors import ModelError
from kvcomm.hf.attention import PartialAttention
from kvcomm.hf.caches import BufferCache, cache_argument
from kvcomm.hf.loading import context_length
from kvcomm.hf.probe import probe_layout
from kvcomm.kv.assembly import Reuse, assemble
from kvcomm.kv.layout import KV
from kvcomm.prompt.tokens import Tokens


class Sequence:
    """One call's KV. The buffer has room for the whole reply, and its first `length` tokens are filled."""

    def __init__(self, buffer: KV) -> None:
        self.buffer = buffer
        self.length = 0
        self.cache = BufferCache(buffer)


class Executor:
    """Runs the stock model over the positions that storage didn't supply. All logits are [vocabulary], in fp32."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval() if isinstance(model, torch.nn.Module) else model
        self.layout = probe_layout(model)
        self.context_length = context_length(model.config)
        self._attention = PartialAttention(model, self.layout)
        self._cache_argument = cache_argument(model)
        self._last_only = (
            {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        )
        self._device = model.device

    def prefill(self, tokens: Tokens, stored: Iterable[Reuse], computed: Tokens, room: int) -> tuple[Sequence, Tensor]:
        """Assemble `stored` in a new buffer of `room` tokens, and compute the ascending positions `computed`."""
        if self.model.training:
            raise ModelError("the model is in training mode, where dropout would spoil stored KV; call model.eval()")
        sequence = Sequence(self.layout.allocate(room))
        assemble(self.layout, sequence.buffer, stored)
        return sequence, self._forward(sequence, tokens[computed], computed)

    def extend(self, sequence: Sequence, tokens: Tokens) -> Tensor:
        """Append `tokens` in one pass."""
        return self._forward(sequence, tokens, np.arange(sequence.length, sequence.length + len(tokens)))

    def step(self, sequences: list[Sequence], tokens: list[int]) -> list[Tensor | BaseException]:
        """Append one token to each sequence. One that fails gets its error in place of logits, and harms no other."""
        results: list[Tensor | BaseException] = []
        for sequence, token in zip(sequences, tokens, strict=True):
            try:
                results.append(self.extend(sequence, np.array([token], dtype=np.int64)))
            except BaseException as error:
                results.append(error)
        return results

    @torch.inference_mode()
    def _forward(self, sequence: Sequence, tokens: Tokens, positions: Tokens) -> Tensor:
        start, end = int(positions[0]), int(positions[-1]) + 1
        position_ids = torch.tensor(positions, device=self._device)[None]
        scattered = len(positions) < end - start
        sequence.cache.aim(start, end, position_ids[0] if scattered else None)
        # A whole prompt and a single token need no mask, and take the same kernels as in stock generation.
        partial = scattered or (start > 0 and len(positions) > 1 and self._attention.tiled)
        with ExitStack() as stack:
            arguments = stack.enter_context(self._attention.for_pass(positions, position_ids)) if partial else {}
            output = self.model(
                input_ids=torch.tensor(tokens, device=self._device)[None],
                position_ids=position_ids,
                use_cache=True,
                **{self._cache_argument: sequence.cache},
                **self._last_only,
                **arguments,
            )
        sequence.length = end
        logits: Tensor = output.logits[0, -1].float()
        return logits
