"""One pass of the stock model: in our buffer, or on a cache of the model's own."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from kvcomm.hf.attention import PartialAttention
from kvcomm.hf.batch import Rows, Unbatchable
from kvcomm.hf.caches import BufferCache
from kvcomm.hf.compat import cache_argument
from kvcomm.hf.watching import Watch
from kvcomm.kv.layout import KV, KVLayout
from kvcomm.prompt.tokens import Tokens


def input_device(model: Any) -> torch.device:
    """Offloaded weights are on no device, and accelerate's hooks take the input to wherever they are loaded."""
    return torch.device("cpu" if model.device.type == "meta" else model.device)


class Forward:
    """A pass returns the logits after its last `keep` tokens, [keep, vocabulary], in fp32."""

    def __init__(self, model: Any, layout: KVLayout) -> None:
        self.attention = PartialAttention(model, layout)
        # The probe has shown that a model whose KV moves goes by `position_ids`, and not by its cache's one length.
        self.batches = layout.movable and self.attention.readable
        self._model, self._layout = model, layout
        self._cache_argument = cache_argument(model)
        parameters = inspect.signature(model.forward).parameters
        self._accepted = set(parameters)
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):  # as a wrapper's may
            self._accepted.add("position_ids")
        self._device = input_device(model)

    @torch.inference_mode()
    def in_buffer(
        self, cache: BufferCache, tokens: Tokens, positions: Tokens, keep: int = 1, watch: Watch | None = None
    ) -> Tensor:
        """Compute `tokens` at the ascending `positions`. Each sees all that the buffer holds before it."""
        start, end = int(positions[0]), int(positions[-1]) + 1
        position_ids = self._row(positions)
        scattered = len(positions) < end - start
        cache.aim(start, end, position_ids[0] if scattered else None)
        # A whole prompt and a single token need no mask, and take the same kernels as in stock generation.
        partial = watch or scattered or (start > 0 and len(positions) > 1 and self.attention.tiled)
        with ExitStack() as stack:
            arguments = stack.enter_context(self.attention.for_pass(positions, position_ids, watch)) if partial else {}
            return self._call(cache, self._row(tokens), position_ids, keep, **arguments)[0][0]

    @torch.inference_mode()
    def in_buffers(self, buffers: list[KV], tokens: list[int], positions: list[int]) -> Tensor:
        """Compute one token in each buffer. Returns logits, [buffers, vocabulary]."""
        rows = Rows(self._layout, buffers, positions)
        input_ids, position_ids = torch.tensor([tokens, positions], device=self._device)[:, :, None]
        try:
            with self.attention.for_rows(rows, self._device) as arguments:
                logits = self._call(rows.cache(), input_ids, position_ids, 1, **arguments)[0][:, 0]
            if len(rows.attended) < len(self._layout.layers):
                raise Unbatchable
        except Unbatchable:
            self.batches = False
            raise
        return logits

    @torch.no_grad()
    def on_cache(self, cache: Any, tokens: Tokens, positions: Tokens, keep: int = 1) -> tuple[Tensor, Any]:
        """Append to a cache of transformers, or to a new one if it is None. Returns the logits and the cache."""
        logits, output = self._call(cache, self._row(tokens), self._row(positions), keep)
        return logits[0], output.get(self._cache_argument)

    def _call(
        self, cache: Any, input_ids: Tensor, position_ids: Tensor, keep: int, **arguments: Any
    ) -> tuple[Tensor, Any]:
        optional = {"position_ids": position_ids, "logits_to_keep": keep}
        output = self._model(
            input_ids=input_ids,
            use_cache=True,
            return_dict=True,
            **{self._cache_argument: cache},
            **{name: value for name, value in optional.items() if name in self._accepted},
            **arguments,
        )
        return output.logits[:, -keep:].float(), output

    def _row(self, values: Tokens) -> Tensor:
        return torch.tensor(values, device=self._device)[None]
