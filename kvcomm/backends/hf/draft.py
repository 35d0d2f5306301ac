"""A call's buffer while its policy plans, and the probes that the policy may run in it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvcomm.backends.hf.capture import AttentionCapture
from kvcomm.backends.hf.executor import Executor
from kvcomm.backends.hf.sequence import Sequence
from kvcomm.cache.assemble import Reuse
from kvcomm.cache.layout import KVLayout
from kvcomm.cache.segment import SegmentMatch
from kvcomm.prompt.tokens import Tokens


@dataclass(frozen=True, eq=False)
class PrefillWorkspace:
    """What a probe assembles or computes stays in the buffer, so a plan with the same `Reuse` gets it for nothing."""

    executor: Executor
    sequence: Sequence
    tokens: Tokens
    prefix: tuple[SegmentMatch, ...]

    @property
    def layout(self) -> KVLayout:
        return self.sequence.layout

    def attention(self, reuse: Iterable[Reuse], positions: Tokens, watch: AttentionCapture) -> Tensor:
        """Run the prompt's `positions` over the exact prefix and `reuse`: [watch.layers, KV heads, tokens]."""
        self.place(reuse)
        return self.executor.probe_attention(self.sequence, self.tokens[positions], positions, watch)

    def deviation(self, reuse: Iterable[Reuse], positions: Tokens, layer: int) -> Tensor:
        """Compute the whole prompt's KV up to `layer`. Returns its squared distance there from that of `reuse`."""
        self.place(reuse)
        kv = self.sequence.buffer.layers[layer]
        stored = [tensor[0][:, positions].float() for tensor in kv]
        rest = np.arange(self.prefix[-1].end if self.prefix else 0, len(self.tokens))
        self.executor.probe_kv(self.sequence, self.tokens[rest], rest, layer)
        changes = (tensor[0][:, positions] - before for tensor, before in zip(kv, stored, strict=True))
        return torch.stack([change.square().sum((0, 2)) for change in changes]).sum(0)

    def place(self, reuse: Iterable[Reuse]) -> None:
        """Assemble the exact prefix and `reuse`, whose corrections run now."""
        self.sequence.place([*map(Reuse, self.prefix), *reuse])
