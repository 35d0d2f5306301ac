"""QCFuse (arXiv 2606.05875): run the query over digests of the stored texts, and recompute what it attends to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch

from kvcomm.backends.hf.capture import AttentionCapture
from kvcomm.cache.assemble import Reuse
from kvcomm.cache.segment import SegmentMatch, positions_of
from kvcomm.errors import ConfigError
from kvcomm.policies.base import Context, Plan, Policy
from kvcomm.policies.checks import check_count, check_share
from kvcomm.policies.selection import highest, share_of
from kvcomm.prompt.tokens import Tokens
from kvcomm.reuse.calibration import Calibration
from kvcomm.reuse.knowledge import Calibrate

_MOST_LAYERS = 10_000


@dataclass(frozen=True)
class QCFuse(Policy):
    """Recomputes the `ratio` of stored tokens that the query, all that follows the last stored text, attends to most.

    To find them, the query runs up to the deepest of the `critical_layers`, and sees only a digest of each preloaded
    text: `digest_ratio` of its tokens, its first `sinks` among them. The layers are a list, a range, or text such as
    "10-12,20". Without them, the first calls probe every layer in full, and the best three are kept.
    """

    ratio: float = 0.3
    digest_ratio: float = 0.1
    sinks: int = 4
    critical_layers: Sequence[int] | str | None = None

    _streams = True

    def __post_init__(self) -> None:
        check_share("ratio", self.ratio)
        check_share("digest_ratio", self.digest_ratio)
        check_count("sinks", self.sinks, 0)
        if self.critical_layers is not None:
            object.__setattr__(self, "critical_layers", _read_layers(self.critical_layers))

    def plan(self, context: Context) -> Plan:
        depth, texts = len(context._layout.layers), context._texts
        given = [int(layer) for layer in self.critical_layers or ()]
        if given and given[-1] >= depth:
            raise ConfigError(f"critical_layers has layer {given[-1]}, and the model's are 0 to {depth - 1}")
        reuse, stored = [Reuse(match) for match in texts], positions_of(texts)
        count = share_of(len(stored), self.ratio)
        if count in (0, len(stored)):
            return Plan(reuse=reuse, recompute=stored[:count].tolist())

        critical = given or context._known.calibration(context._salt).critical_layers
        fresh = context._uncovered(texts)
        whole = np.concatenate([np.arange(context.exact_tokens), fresh])
        seen = np.sort(np.hstack([np.tile(whole, (depth, 1)), *(self._digest(text, depth) for text in texts)]))
        watch = AttentionCapture(
            layers=critical or range(depth),
            queries=len(context.tokens) - texts[-1].end,
            sees=seen.__getitem__ if critical else None,
        )
        paid = context._draft.attention(reuse, fresh, watch).mean(1)[:, stored]
        updates = [] if critical else [Calibrate(context._salt, Calibration.of(paid, count))]
        return Plan(reuse=reuse, recompute=highest(stored, paid.mean(0), count), _updates=updates)

    def _digest(self, text: SegmentMatch, depth: int) -> Tokens:
        """The positions that stand for `text`, [layers, tokens]. One that wasn't preloaded is seen whole."""
        if text.segment.salience is None:
            return np.tile(np.arange(text.start, text.end), (depth, 1))
        salience = text.segment.salience[:, text.offset : text.offset + len(text)].clone()
        sinks = min(self.sinks, len(text))
        salience[:, :sinks] = torch.arange(sinks + 1, 1, -1)  # attention is at most 1
        positions: Tokens = salience.topk(share_of(len(text), self.digest_ratio)).indices.numpy() + text.start
        return positions


def _read_layers(given: object) -> tuple[int, ...]:
    layers: Sequence[object] = given if isinstance(given, list | tuple | range) else ()
    if isinstance(given, Integral):
        layers = [given]
    elif isinstance(given, str):
        pieces = [re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", piece) for piece in given.split(",")]
        spans = [range(int(piece[1]), int(piece[2] or piece[1]) + 1) if piece else range(0) for piece in pieces]
        layers = [layer for span in spans for layer in span] if all(spans) else ()
    numbers = [int(each) for each in layers[:_MOST_LAYERS] if isinstance(each, Integral) and not isinstance(each, bool)]
    if not numbers or len(numbers) < len(layers[: _MOST_LAYERS + 1]) or min(numbers) < 0:
        raise ConfigError(
            f"critical_layers must be layers counted from 0, as a list, a range or text such as 10-12,20; "
            f"got {given!r:.60}"
        )
    return tuple(sorted(set(numbers)))
