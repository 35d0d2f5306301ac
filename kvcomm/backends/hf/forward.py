"""One pass of the stock model: in our buffer, or on a cache of the model's own."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcomm.backends.hf.attention import PartialAttention
from kvcomm.backends.hf.batch import Rows, Unbatchable
from kvcomm.backends.hf.caches import BufferCache
from kvcomm.backends.hf.capture import AttentionCapture
from kvcomm.backends.hf.compat import cache_argument
from kvcomm.backends.hf.compiled import CompiledStep
from kvcomm.cache.devices import send
from kvcomm.cache.layout import KV, KVLayout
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
        self.compiled: CompiledStep | None = None
        self._host_fp32 = all(
            layer.keys.device.type == "cpu" and layer.keys.dtype == torch.float32 for layer in layout.layers
        )
        self._model, self._layout = model, layout
        self._cache_argument = cache_argument(model)
        parameters = inspect.signature(model.forward).parameters
        self._accepted = set(parameters)
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):  # as a wrapper's may
            self._accepted.add("position_ids")
        self.device = input_device(model)

    @property
    def batches_one(self) -> bool:
        """A lone step gains from a batch's attention too. In half precision, stock's kernels keep stock's ties."""
        return self._host_fp32 or self.compiled is not None

    @torch.inference_mode()
    def in_buffer(
        self,
        cache: BufferCache,
        tokens: Tokens,
        positions: Tokens,
        keep: int = 1,
        watch: AttentionCapture | None = None,
    ) -> Tensor:
        """Compute `tokens` at the ascending `positions`. Each sees all that the buffer holds before it."""
        start, end = int(positions[0]), int(positions[-1]) + 1
        position_ids = self._row(positions)
        scattered = len(positions) < end - start
        cache.aim(start, end, position_ids[0] if scattered else None)
        forward = partial(self._logits, cache, self._row(tokens), position_ids, keep)
        if watch or scattered or (start > 0 and len(positions) > 1 and self.attention.tiled):
            return self.attention.run(forward, positions, position_ids, watch)[0]
        return forward()[0]  # a whole prompt and a single token need no mask

    def fixed(self, buffer: KV, inputs: Tensor, keys: int) -> Tensor:
        """The same over the first `keys`, for tokens above positions, [2, queries], that the host doesn't read."""
        cache, (input_ids, position_ids) = BufferCache(buffer), inputs[:, None]
        cache.aim(0, keys, position_ids[0])
        forward = partial(self._logits, cache, input_ids, position_ids, 1)
        return self.attention.run_masked(forward, np.full(inputs.shape[1], keys - 1), position_ids)[0]

    @torch.inference_mode()
    def in_buffers(self, buffers: list[KV], tokens: list[int], positions: list[int]) -> Tensor:
        """Compute one token in each buffer. Returns logits, [buffers, vocabulary]."""
        rows = Rows(self._layout, buffers, positions)
        input_ids, position_ids = send(torch.tensor([tokens, positions]), self.device)[:, :, None]
        try:
            with self.attention.for_rows(rows, self.device) as arguments:
                if self.compiled and len(buffers) == 1:
                    logits = self.compiled(rows, input_ids, position_ids, arguments["attention_mask"])[:, 0]
                else:
                    logits = self._logits(rows.cache(), input_ids, position_ids, 1, **arguments)[:, 0]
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

    def _logits(self, *inputs: Any, **arguments: Any) -> Tensor:
        return self._call(*inputs, **arguments)[0]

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
        return send(torch.tensor(values), self.device)[None]
