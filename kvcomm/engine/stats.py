"""An engine's figures, as `stats()` and `anchors` give them."""

from dataclasses import dataclass
from typing import TypedDict

from kvcomm.cache.compression import CompressedKV
from kvcomm.cache.scope import salt_and_variant
from kvcomm.cache.segment import Segment
from kvcomm.engine.engine import Engine
from kvcomm.policies.anchor_pool import AnchorPool
from kvcomm.policies.learned.state import RouteState
from kvcomm.reuse.recent import RecentStats
from kvcomm.reuse.state import AuditTally, Route


class _Audited(TypedDict):
    audits: int  # how many have run
    audited_calls: int  # those of them whose call reused KV
    audited_kl: float | None  # the mean KL of those calls; None without any
    audited_top_token: float | None  # how often their likeliest token was the dense model's; None without any


class RouteStats(_Audited):
    """One route in `stats()`. Its figures include those of loaded files.

    `variant` is empty for the plain model, and `int8` under `weight_bits`. Otherwise it names the adapters, with their
    hash, and it ends in `long` past the length at which LongRoPE switches frequencies.
    """

    producer: str
    reader: str
    slot: str
    salt: str
    variant: str
    observations: float  # the calls that its regression has learned from, of which older ones count less


class Stats(_Audited):
    """What `stats()` returns: what the engine holds now, and totals since it started or was reset.

    `saved_seconds` is what plain prefix caching would have spent on prefills, less what this engine spent on prefills,
    audits, learning, lookahead and preloading. It can be negative. Audits are most frequent while a route is new, so
    `audited_kl` weighs early calls most.
    """

    memory: int  # the budget, in bytes
    bytes: int  # what is held, without the buffers
    buffer_bytes: int  # the buffers of running calls and the one that is kept for the next; they count in `memory` too
    anchor_bytes: int  # of `bytes`: anchors
    learned_bytes: int  # of `bytes`: other learned state
    staged_bytes: int  # of `bytes`: what belongs to open requests
    segments: int  # stored runs of tokens, each with its KV
    anchors: int
    open_requests: int
    evictions: int  # how often something left memory to make room
    compressions: int  # how often a segment was compressed to make room
    compressed_bytes: int  # of `bytes`: compressed segments
    stored_tokens: int  # the tokens of all segments
    dropped: int  # how often KV, an update or an audit was lost, because it didn't fit or it failed
    calls: int  # finished calls
    reusing_calls: int  # those with any reused token
    tied_calls: int  # those that reused at first, and were computed again at a near tie
    exact_tokens: int
    reused_tokens: int
    computed_tokens: int
    unaudited_tokens: int  # reused under a policy without a KL budget, or before a route's reuse was first audited
    drafted_tokens: int  # tokens of drafts that were checked
    accepted_tokens: int  # those that were right
    ahead_calls: int  # calls for which lookahead had prompt tokens ready
    ahead_tokens: int  # those tokens
    audit_seconds: float  # spent on audits, and on learning from them
    ahead_seconds: float  # spent on lookahead, whether or not it was used
    saved_seconds: float  # the net time saved against prefix caching
    recent_audits: RecentStats  # the last 100 audits of calls that reused, with those of loaded files
    routes: list[RouteStats]  # those that any policy has audited, or `learned` has served


@dataclass(frozen=True)
class AnchorStats:
    """One anchor of the `anchor` policy. Its `len()` is its tokens."""

    _tokens: int
    uses: int  # how often it had a run's highest weight
    nbytes: int

    def __len__(self) -> int:
        return self._tokens


def anchors_of(engine: Engine) -> dict[Route, tuple[AnchorStats, ...]]:
    pools = ((route, pool.anchors) for route, pool in engine.learned.all_of(AnchorPool).items() if pool.anchors)
    return {route: tuple(AnchorStats(len(each), each.uses, each.nbytes) for each in held) for route, held in pools}


def stats_of(engine: Engine) -> Stats:
    budget, transactions, totals = engine.cache.budget, engine.cache.transactions, engine.totals()
    ahead_seconds = engine.lookahead.seconds + sum(job.seconds for job in list(engine.lookahead.jobs))
    with budget.lock:
        pools = engine.learned.all_of(AnchorPool).values()
        anchor_bytes = sum(pool.nbytes for pool in pools)
        segments = [item for item in budget.charges if isinstance(item, Segment)]
        return Stats(
            memory=budget.limit,
            bytes=budget.nbytes,
            buffer_bytes=budget.pool.nbytes,
            anchor_bytes=anchor_bytes,
            learned_bytes=engine.learned.nbytes - anchor_bytes,
            staged_bytes=sum(budget.charges[item].nbytes for item in transactions.owners),
            segments=len(segments),
            stored_tokens=sum(len(each.tokens) for each in segments if not each.snapshot),
            compressed_bytes=sum(each.nbytes for each in segments if isinstance(each.kv, CompressedKV)),
            compressions=engine.cache.compressor.compressions,
            anchors=sum(len(pool.anchors) for pool in pools),
            open_requests=len(transactions),
            evictions=budget.evictions,
            dropped=budget.dropped,
            **_audited(engine.audits.tally),
            calls=totals["calls"],
            reusing_calls=totals["reusing_calls"],
            tied_calls=totals["tied_calls"],
            exact_tokens=totals["exact_tokens"],
            reused_tokens=totals["reused_tokens"],
            computed_tokens=totals["computed_tokens"],
            unaudited_tokens=totals["unaudited_tokens"],
            drafted_tokens=totals["drafted_tokens"],
            accepted_tokens=totals["accepted_tokens"],
            ahead_calls=totals["ahead_calls"],
            ahead_tokens=totals["ahead_tokens"],
            audit_seconds=engine.audits.seconds,
            ahead_seconds=ahead_seconds,
            saved_seconds=totals["saved"] - engine.audits.seconds - ahead_seconds - engine.learned.seconds,
            recent_audits=engine.learned.recent.stats(),
            routes=_routes(engine),
        )


def _routes(engine: Engine) -> list[RouteStats]:
    """Those that any policy has audited, or `learned` has served, without its pools."""
    tallies, states = engine.learned.all_of(AuditTally), engine.learned.all_of(RouteState)
    return [
        RouteStats(
            producer=route.producer,
            reader=route.reader,
            slot=route.slot,
            salt=salt,
            variant=variant,
            observations=states[route].observations if route in states else 0,
            **_audited(tallies.get(route, AuditTally())),
        )
        for route in sorted({*tallies, *states})
        if route.reader
        for salt, variant in [salt_and_variant(route.salt)]
    ]


def _audited(tally: AuditTally) -> _Audited:
    kl, top_token = (total / tally.calls if tally.calls else None for total in (tally.kl, tally.top_token))
    return _Audited(audits=tally.audits, audited_calls=tally.calls, audited_kl=kl, audited_top_token=top_token)
