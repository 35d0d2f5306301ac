"""The learned policy's plan: correct stored texts, and recompute the tokens whose error matters most."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from kvcomm.backends.hf.capture import AttentionCapture
from kvcomm.cache.assemble import Reuse
from kvcomm.cache.segment import SegmentMatch, TokenProvenance, positions_of
from kvcomm.policies.base import Context, Plan
from kvcomm.policies.selection import highest
from kvcomm.prompt.tokens import Tokens
from kvcomm.reuse.attention_prior import expected_attention, regard
from kvcomm.reuse.knowledge import RouteState, pooled_route
from kvcomm.reuse.regression import Corrector, Regression

_TAIL = 16  # tokens at the prompt's end, which are always computed
_QUERIES = 24  # of a probe, at most
_PROBE_PAYS = 3  # a probe is run when it chooses this many times the tokens that it costs
_PASS_TOKENS = 32  # what a pass costs by itself
_BORROWED = 0.7  # of the change that other routes predict; all of it overshoots where they differ from this one
_NEIGHBOURS = 4
_COMPUTED_ERROR = 0.01  # of a moved token's, for one that an earlier turn of the conversation computed


def repair(context: Context, states: Mapping[SegmentMatch, RouteState], count: int) -> Plan:
    """Reuse the texts of `states`, but for the prompt's tail and `count` tokens more."""
    texts, length = [text for text in context._texts if text in states], len(context.tokens)
    own = [states[text].regression for text in texts]
    correctors = [_corrector(context, text, regression) for text, regression in zip(texts, own, strict=True)]
    reuse = list(map(Reuse, texts, correctors))
    context._draft.place(reuse)

    stored = positions_of(texts)
    before_tail = int(np.searchsorted(stored, length - _TAIL))
    fresh = np.union1d(context._uncovered(texts), stored[before_tail:])
    moved = torch.from_numpy(np.concatenate([text.provenance for text in texts]) == TokenProvenance.MOVED)
    errors = _errors(texts, correctors, len(context._layout.layers)) * torch.where(moved, 1, _COMPUTED_ERROR)
    if count >= _PROBE_PAYS * (len(fresh) + _PASS_TOKENS):
        attention = _probed_attention(context, reuse, fresh)[:, stored]
    else:
        regards = [
            regard(regression.moments.regard, len(text)) if regression else torch.ones(len(text))
            for text, regression in zip(texts, own, strict=True)
        ]
        attention = expected_attention(stored, length) * torch.cat(regards)

    # Attention alone chooses badly: a token that is recomputed among wrong neighbours stays wrong.
    size = errors.sqrt().mean(0).square()
    around = size + avg_pool1d(size[None], 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS)[0]
    seen = (attention * errors).mean(0)
    scores = (around / around.sum() + seen / seen.sum()).nan_to_num(0)[:before_tail]
    return Plan(
        reuse=reuse,
        recompute=[*highest(stored[:before_tail], scores, count), *stored[before_tail:].tolist()],
        reason="a template's own text costs little to compute, and much to reuse",
        reasons={text: "its route isn't trusted as far as the others" for text in context._texts if text not in states},
    )


def _corrector(context: Context, text: SegmentMatch, own: Regression | None) -> Corrector | None:
    if text.kind == "conversation":  # it was corrected when it came in
        return None
    regression = own or context._known.state(pooled_route(text)).regression
    return Corrector(regression, len(text), 1 if own else _BORROWED) if regression else None


def _errors(texts: list[SegmentMatch], correctors: list[Corrector | None], layers: int) -> Tensor:
    """Each stored token's squared error, up to a factor: [layers, tokens].

    What a correction leaves is in proportion to what it changed. Without one, a text's first tokens are worst.
    """
    known = [corrector.changes() if corrector else None for corrector in correctors]
    measured = [changes for changes in known if changes is not None]
    usual = torch.cat(measured, 1).mean(1, keepdim=True) if measured else torch.ones(layers, 1)
    guesses = (usual * (1 + 2 * (-torch.arange(len(text)) / 16).exp()).square() for text in texts)
    return torch.cat([guess if changes is None else changes for guess, changes in zip(guesses, known, strict=True)], 1)


def _probed_attention(context: Context, reuse: list[Reuse], fresh: Tokens) -> Tensor:
    """What the prompt's last tokens pay each token, [layers, tokens]."""
    last = int((fresh >= len(context.tokens) - _QUERIES).sum())
    return context._draft.attention(reuse, fresh, AttentionCapture(range(len(context._layout.layers)), last)).mean(1)
