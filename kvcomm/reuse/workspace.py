"""A call's buffer while its policy plans: assembling stored KV in it, and asking for probes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from kvcomm.cache.assemble import Correction, KVView, Placement
from kvcomm.cache.devices import send
from kvcomm.cache.index import Matches
from kvcomm.cache.layout import KV, KVLayout, LayerKV
from kvcomm.cache.segment import Match, SegmentMatch, positions_of
from kvcomm.errors import ConfigError
from kvcomm.prompt.tokens import Prompt, Tokens
from kvcomm.reuse.capture import AttentionCapture
from kvcomm.reuse.costs import Costs
from kvcomm.reuse.lineage import Lineages
from kvcomm.reuse.replay import outside_windows, replayed_before
from kvcomm.reuse.state import LearnedState


@dataclass(frozen=True)
class Reuse:
    """Take a match's KV from storage, through `correction` if there is one.

    A correction is a `LinearCorrection`, or a function that is called as `correction(layer, keys, values)` and changes
    the two tensors in place. They are fp32 copies of shape [1, kv_heads, tokens, size], with the rotation taken out.
    """

    match: Match
    correction: Correction | None = None


class Probe(NamedTuple):
    """A partial pass that a policy waits for: the prompt's `positions`, up to and with `last_layer`."""

    positions: Tokens
    last_layer: int
    capture: AttentionCapture | None
    replayed: Tokens | None = None  # those of `positions` that a hybrid runs only for its recurrent state


@dataclass(eq=False)
class PrefillWorkspace:
    """What stands behind a `Context`. Whatever a probe assembles or computes stays in the buffer."""

    layout: KVLayout
    prompt: Prompt
    salt: str
    matches: Matches
    learned: LearnedState
    lineages: Lineages
    costs: Costs
    buffer: KV | None  # None once the plan is made, so that nothing that a policy keeps holds the buffer
    wait_for: Callable[[Probe], object] = lambda probe: None
    _placed: dict[Match, Reuse] = field(default_factory=dict)
    _probed: tuple[Tokens, dict[Match, Reuse]] | None = None  # by the last probe, if it took every layer; and over what

    def base_kv(self, match: Match) -> KVView:
        stored = self._offered(match)
        return KVView(self.layout, stored.segment.kv, stored.offset, stored.segment.start + stored.offset, len(stored))

    def assemble(self, reuse: Iterable[Reuse], exact_tokens: int | None = None) -> None:
        """Write the exact prefix, as far as `exact_tokens`, and `reuse`. What is there already isn't written again."""
        if self.buffer is None:
            raise ConfigError("a context can assemble and probe only until `plan` returns")
        prefix = (Reuse(match) for match in self.matches.prefix if exact_tokens is None or match.start < exact_tokens)
        for each in (*prefix, *reuse) if self.layout.layers else ():
            if self._placed.get(each.match) != each:
                Placement(self.layout, self.buffer, self._offered(each.match), each.correction).write()
                self._placed[each.match], self._probed = each, None

    def content_at(self, positions: Tokens) -> list[Tensor]:
        positions = np.asarray(positions)
        if self.buffer is None or not np.isin(positions, positions_of(self._placed)).all():
            raise ConfigError("content_at takes positions of matches that have been assembled, until `plan` returns")
        index, whole = (
            torch.from_numpy(positions.astype(np.int64)),
            KVView(self.layout, self.buffer, 0, 0, len(self.prompt.tokens)),
        )
        indexes = {device: send(index, device) for device in self.layout.devices}
        tensors = (whole.content(layer)[0] for layer in range(whole.layers))
        return [each.index_select(1, indexes[each.device]).float() for each in tensors]

    def skipped(self, reuse: Iterable[Reuse], positions: Tokens) -> Tokens:
        moved, positions = [each.match for each in reuse], np.asarray(positions)
        if not np.isin(positions, positions_of(moved)).all():
            raise ConfigError("skipped takes positions of the matches in `reuse`")
        positions = positions.astype(np.int64)
        if not self.layout.state:
            return positions
        return outside_windows(positions, moved, self.matches.exact_tokens, len(self.prompt.tokens))

    def probed_under(self, reuse: Iterable[Reuse]) -> Tokens:
        """The positions whose KV the last probe computed in every layer, and that assembling `reuse` leaves alone."""
        if self._probed is None or any(self._probed[1].get(each.match) != each for each in reuse):
            return np.arange(0)
        return self._probed[0]

    def probe(self, reuse: Iterable[Reuse], positions: Tokens, layer: int, capture: AttentionCapture | None) -> KVView:
        self.assemble(taken := list(reuse))
        self._check_probe(taken, positions := np.asarray(positions), layer)
        if self.layout.state:  # nothing may come between the queries
            before = positions[positions <= capture.queries[0]] if capture else positions
            replayed = replayed_before(before, self.matches.exact_tokens)
            self.wait_for(Probe(np.union1d(positions, replayed), layer, capture, replayed))
        else:
            self.wait_for(Probe(positions, layer, capture))
            whole = layer == len(self.layout.layers) - 1 and not (capture and capture.sees)
            self._probed = (positions.astype(np.int64), dict(self._placed)) if whole else None
        buffer, length = cast(KV, self.buffer), int(positions[-1]) + 1
        # A copy of what was computed: the rest of the buffer, and later all of it, may hold another call's KV.
        probed = (buffer.read(at, 0, length) for at in range(0 if capture else layer + 1))
        return KVView(self.layout, KV([LayerKV(keys.clone(), values.clone()) for keys, values in probed]), 0, 0, length)

    def close(self) -> None:
        self.buffer, self._placed, self._probed = None, {}, None

    def _offered(self, match: Match) -> SegmentMatch:
        if not isinstance(match, SegmentMatch) or match not in (*self.matches.others, *self.matches.prefix):
            raise ConfigError(f"expected one of context.matches, got {match!r:.60}")
        return match

    def _check_probe(self, reuse: list[Reuse], positions: Tokens, layer: int) -> None:
        """Refuse one that would read memory that nothing wrote, or write over the exact prefix."""
        exact, length = self.matches.exact_tokens, len(self.prompt.tokens)
        if not self.layout.movable or layer not in range(len(self.layout.layers)):
            raise ConfigError(f"a probe needs KV that can be moved, and one of the model's layers; got layer {layer!r}")
        ascending = positions.ndim == 1 and positions.dtype.kind == "i" and (np.diff(positions) > 0).all()
        if not (ascending and len(positions) and exact <= positions[0] and positions[-1] < length):
            raise ConfigError(f"a probe's positions must ascend, from {exact} at the least to {length - 1} at the most")
        covered = np.union1d(positions, positions_of(each.match for each in reuse))
        if np.searchsorted(covered, positions[-1]) < positions[-1] - exact:
            raise ConfigError("a probe must compute or reuse every token between the exact prefix and its last")
