"""What a hybrid computes beyond its policy's plan: the seams of moved text, and a replay before each computed token.

Its recurrent layers skip all other moved text. A convolution needs only its last few inputs, and for linear attention
this relies on the state forgetting, as Tail-Replay (arXiv 2608.30310) does. A replayed token keeps its stored KV,
because what it would compute from a state that has just skipped text is worse.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from kvcomm.cache.segment import Match
from kvcomm.prompt.tokens import Tokens

_SEAM_TOKENS = 16  # at the start of a moved text
_REPLAY_TOKENS = 16  # before any token that is computed
_TAIL_TOKENS = 64  # at the end of the last moved text, since the reply goes on from that state


def seam_windows(moved: Iterable[Match]) -> list[range]:
    """The first tokens of each text, which are computed: convolutions put the text before them into their KV."""
    return [range(match.start, match.end)[:_SEAM_TOKENS] for match in moved if match.kind != "conversation"]


def replay_windows(computed: Tokens, start: int) -> Iterator[tuple[range, bool]]:
    """For each gap in `computed`, which ascend from `start` on: its last positions, and whether they are all of it."""
    before = np.concatenate([[start - 1], computed[:-1]])
    gaps = [range(before[at] + 1, computed[at]) for at in np.flatnonzero(computed - before > 1)]
    for gap in gaps:
        first = min(gap.stop - _REPLAY_TOKENS, gaps[-1].stop - _TAIL_TOKENS)
        yield range(max(first, gap.start), gap.stop), first <= gap.start


def replayed_before(computed: Tokens, start: int) -> Tokens:
    """The positions of all those windows."""
    windows = (np.arange(window.start, window.stop) for window, _ in replay_windows(computed, start))
    return np.concatenate([np.arange(0), *windows])


def outside_windows(reused: Tokens, moved: Iterable[Match], start: int, end: int) -> Tokens:
    """Those of `reused` that are in no seam or replay, if all others from `start` to `end` are computed."""
    reused = np.setdiff1d(reused, [position for window in seam_windows(moved) for position in window])
    return np.setdiff1d(reused, replayed_before(np.setdiff1d(np.arange(start, end), reused), start))
