"""An audit: after a reply is out, measure how far its call strayed from the dense model, and learn from the truth."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvcomm.backends.hf.capture import AttentionCapture
from kvcomm.backends.hf.divergence import KL_TOKENS, kl_divergence
from kvcomm.backends.hf.sequence import Sequence
from kvcomm.cache.segment import SegmentMatch, positions_of
from kvcomm.engine.job import Chunks, Job, chunk
from kvcomm.engine.planning import Planner
from kvcomm.policies.base import AuditOrder
from kvcomm.prompt.tokens import Tokens
from kvcomm.reuse.attention_prior import expected_attention, observe_regard
from kvcomm.reuse.estimator import Finding
from kvcomm.reuse.knowledge import pooled_route
from kvcomm.reuse.observation import Route
from kvcomm.reuse.regression import FADING, Moments

_CHUNK = 512  # tokens; all of a chunk is lost when it gives way, and shorter ones cost more for each token
_WATCHED = 16  # tokens of the reply, whose attention is learned from
_BROKEN = 10.0  # the KL that is charged for logits that aren't numbers


class Audit(Job):
    """It owns the call's buffer, `served`, whose KV is exact up to `approximate`, or all of it if that is None.

    KL is taken along the first tokens of `reply`, which are the dense model's own until the two differ.
    A call without a reply is judged along the dense model's greedy one.
    """

    def __init__(
        self, order: AuditOrder, planner: Planner, served: Sequence, approximate: int | None, reply: Tokens
    ) -> None:
        self._order, self._planner, self._served, self._approximate = order, planner, served, approximate
        self._executor, self._learning = planner.executor, planner.learning
        self._prompt = planner.order.prompt.tokens
        self._most = min(KL_TOKENS, served.variant.longest - len(self._prompt) + 1)
        self._reply = reply[: self._most]
        self._room = len(self._prompt) + self._most
        self.nbytes = served.layout.nbytes(self._room if served.loan else served.room)
        self.subject = frozenset(order.matches.values())
        self.segments = frozenset(match.segment for match in (*planner.matches.prefix, *planner.matches.others))

    def detached(self) -> Self:
        """Give the engine's spare buffer back, if the call had that."""
        if self._served.loan:
            self._served = self._served.head(len(self._prompt), self._room)
        return self

    def run(self) -> Chunks[None]:
        routes = {*self._order.matches.values(), *self._order.pools}
        if not self._order.is_due(map(self._learning.state, routes)):
            return  # an audit that was ahead of this one has told us enough
        dense = yield from self._dense()
        reply = self._reply if len(self._reply) else (yield from self._greedy_reply(dense))
        judged = self._served if self._order.trial is None else (yield from chunk(self._try))
        fed = np.concatenate([self._prompt[-1:], reply[:-1]])
        logits = []
        for sequence in (dense, judged):
            logits.append((yield from chunk(partial(self._executor.follow, sequence, fed, len(self._prompt) - 1))))
        kl = float(kl_divergence(*logits).mean())
        if not logits[0].isfinite().all():
            raise FloatingPointError("the dense model's logits aren't all numbers")
        agreement = float((logits[0].argmax(-1) == logits[1].argmax(-1)).float().mean())
        finding = Finding(kl if isfinite(kl) else _BROKEN, agreement, self._order.exposure, judged is self._served)
        self._learning.record(routes, finding)
        yield from self._learn(dense, fed)

    def _dense(self) -> Chunks[Sequence]:
        if self._approximate is None:
            return self._served
        dense = self._served.head(self._approximate, self._room)
        for start in range(self._approximate, len(self._prompt), _CHUNK):
            yield from chunk(partial(self._executor.extend, dense, self._prompt[start : start + _CHUNK]))
        return dense

    def _greedy_reply(self, dense: Sequence) -> Chunks[Tokens]:
        reply: list[int] = []
        last = self._prompt[-1:]
        while len(reply) < self._most and not (reply and reply[-1] in self._executor.end_tokens):
            logits: Tensor = yield from chunk(
                partial(self._executor.follow, dense, last, len(self._prompt) - 1 + len(reply))
            )
            reply.append(int(logits.argmax()))
            last = np.array(reply[-1:])
        return np.array(reply)

    def _try(self) -> Sequence:
        """Serve the prompt again, under the plan that was thought too risky."""
        assert self._order.trial
        return self._planner.serve(self._order.trial, self._room).sequence

    def _learn(self, dense: Sequence, fed: Tokens) -> Chunks[None]:
        runs: dict[Route, dict[SegmentMatch, Tensor]] = defaultdict(dict)
        for text, regard in (yield from self._regard(dense, fed[:_WATCHED])).items():
            if text.kind == "run":
                runs[self._order.matches[text]][text] = regard
        pooled: dict[Route, Moments] = {}
        for route, texts in runs.items():
            moments = Moments.observe(dense.layout, dense.buffer, texts)
            yield
            if moments.finite:
                self._learning.learn(route, moments, FADING)
                pool = pooled_route(next(iter(texts)))
                pooled[pool] = pooled[pool].plus(moments) if pool in pooled else moments
                yield
        for pool, moments in pooled.items():
            self._learning.learn(pool, replace(moments, observations=1), FADING)
            yield

    def _regard(self, dense: Sequence, fed: Tokens) -> Chunks[dict[SegmentMatch, Tensor]]:
        """Where the reply looks, by text."""
        texts, start = list(self._order.matches), len(self._prompt) - 1

        def watch() -> Tensor:
            watched = AttentionCapture(range(len(dense.buffer.layers)), len(fed))
            return self._executor.probe_attention(dense, fed, np.arange(start, start + len(fed)), watched)

        stored = positions_of(texts)
        paid = (yield from chunk(watch)).mean((0, 1))[stored]
        both = torch.stack([paid / paid.sum().clamp_min(1e-9), expected_attention(stored, len(self._prompt))])
        return {
            text: observe_regard(*part) for text, part in zip(texts, both.split(list(map(len, texts)), 1), strict=True)
        }
