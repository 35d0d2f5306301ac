"""A decoding step through `torch.compile`, on a CPU.

The compiled model has no cache. Its attention is one opaque operation, which writes the new KV into the buffer and
attends there. So the graph knows nothing of buffers or lengths, and is compiled once.
"""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvcomm.backends.hf.batch import Rows, attend_one

_under_way = threading.local()


@torch.library.custom_op("kvcomm::attend", mutates_args=())
def attend_in_buffer(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Each layer needs the one before it, so they come in order."""
    rows: Rows = _under_way.rows
    return rows.attend_in(len(rows.attended), query, key, value, partial(attend_one, scale=scale))


@attend_in_buffer.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return query.new_empty(query.shape[0], 1, query.shape[1], value.shape[3])


class CompiledStep:
    def __init__(self, model: Any) -> None:
        def step(input_ids: Tensor, position_ids: Tensor, attention_mask: Tensor) -> Any:
            inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": attention_mask}
            return model(**inputs, use_cache=False, return_dict=True, kvcomm_compiled=True).logits.float()

        self._step = torch.compile(step, fullgraph=True, dynamic=False)

    def __call__(self, rows: Rows, input_ids: Tensor, position_ids: Tensor, mask: Tensor) -> Tensor:
        _under_way.rows = rows
        try:
            logits: Tensor = self._step(input_ids, position_ids, mask)
            return logits
        finally:
            del _under_way.rows
