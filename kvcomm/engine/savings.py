"""What a call saved against plain prefix caching, and how much of its reuse no audit covers."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64

from kvcomm.cache.transaction import Request, RequestStatus, status_of
from kvcomm.prompt.tokens import Tokens
from kvcomm.reuse.interface import budget_of
from kvcomm.reuse.state import AuditTally

if TYPE_CHECKING:
    from kvcomm.engine.sequence import Sequence

_BLOCK = 16  # tokens


class ForgonePrefixes:
    """The sequences that prefix caching would hold as exact KV, where this engine's is approximate: their hashes.

    Reusing a text that follows such a prefix saves nothing. As with KV, what a request adds counts only for itself
    until it commits. It is for the engine's thread.
    """

    def __init__(self, most_tokens: int) -> None:
        self._most = most_tokens // _BLOCK
        self._blocks = OrderedDict[int, tuple[RequestStatus, ...]]()  # with their owners

    def add(self, tokens: Tokens, salt: str, request: Request) -> None:
        for block in reversed(list(_chain(tokens, salt))):  # so that its end leaves first
            owners = {each for each in self._blocks.get(block, ()) if each.committed is not False}
            if not any(each.committed for each in owners):
                self._blocks[block] = tuple({*owners, status_of(request)})
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._most:
            self._blocks.popitem(last=False)

    def length(self, tokens: Tokens, salt: str, request: Request) -> int:
        held, own = 0, status_of(request)
        for block in _chain(tokens, salt):
            if not any(each.committed or each is own for each in self._blocks.get(block, ())):
                break
            held += _BLOCK
        return held


def _chain(tokens: Tokens, salt: str) -> Iterator[int]:
    hasher = xxh3_64(ascii(salt).encode())
    for start in range(0, len(tokens) - _BLOCK + 1, _BLOCK):
        hasher.update(tokens[start : start + _BLOCK].tobytes())
        yield hasher.intdigest()


def prefill_saving(sequence: "Sequence[Any]") -> float:
    """Seconds, for a call whose prefill has just ended.

    Its own time counts as measured, unless it was a plain prefill too: the difference of two estimates has no noise.
    """
    engine, params, prefill = sequence.engine, sequence.params, sequence.prefill
    if params.received or not engine.scheduler.cost.dense_rate:  # the first is in the other engine's figures
        return 0
    tokens, estimate = params.prompt.tokens, engine.scheduler.dense_seconds
    cached = max(sequence.stored.exact_tokens, engine.forgone.length(tokens[:-1], params.salt, sequence.request))
    if prefill.report.reused_tokens or sequence.probed:
        spent = sequence.seconds
    else:
        spent = estimate(prefill.computed) + (sequence.seconds - sequence.pass_seconds) * params.policy.moves_kv
    return estimate(np.arange(cached, len(tokens))) - spent


def unaudited_tokens(sequence: "Sequence[Any]") -> int:
    """Those that it reused under a policy without a budget, or on a route where no call that reused was audited."""
    params, prefill, found = sequence.params, sequence.prefill, 0
    if budget_of(params.policy) is None:
        return prefill.report.reused_tokens
    written = prefill.computed if prefill.probed is None else prefill.written
    for match in (each.match for each in sequence.plan.reuse):
        route = sequence.engine.lineages.route(match, params.prompt.agent, params.salt)
        if not sequence.engine.learned.get(AuditTally, route).calls:
            found += len(match) - int(np.diff(np.searchsorted(written, [match.start, match.end]))[0])
    return found
