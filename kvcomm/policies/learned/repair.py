"""The learned policy's plan: correct stored texts, and recompute the tokens whose error matters most."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from kvcomm.policies.learned.attention_prior import attention_prior, expected_attention
from kvcomm.policies.learned.regression import Regression, place_features
from kvcomm.policies.learned.state import RouteState, pooled_route
from kvcomm.policies.selection import highest, uncovered
from kvcomm.reuse.interface import Context, LinearCorrection, Match, Plan, Reuse, TokenProvenance, Tokens, positions_of

_TAIL = 16  # tokens at the prompt's end, which are always computed
_QUERIES = 24  # of a probe, at most
_PROBE_PAYS = 3  # a probe is run when it chooses this many times the tokens that it costs
_PASS_TOKENS = 32  # what a pass costs by itself
_BORROWED = 0.7  # of the change that other routes predict; all of it overshoots where they differ from this one
_NEIGHBOURS = 4
_COMPUTED_ERROR = 0.01  # of a moved token's, for one that an earlier turn of the conversation computed


def repair(context: Context, states: Mapping[Match, RouteState], count: int) -> Plan:
    """Reuse the texts of `states`, but for the prompt's tail and `count` tokens more."""
    texts, length = [text for text in context.texts if text in states], len(context.tokens)
    own = [states[text].regression for text in texts]
    corrections = [_correction(context, text, regression) for text, regression in zip(texts, own, strict=True)]
    reuse = list(map(Reuse, texts, corrections))
    context.assemble(reuse)

    stored = positions_of(texts)
    before_tail = int(np.searchsorted(stored, length - _TAIL))
    fresh = np.union1d(uncovered(context, texts), stored[before_tail:])
    moved = torch.from_numpy(np.concatenate([text.provenance for text in texts]) == TokenProvenance.MOVED)
    errors = _errors(texts, corrections, len(context.devices)) * torch.where(moved, 1, _COMPUTED_ERROR)
    if count >= _PROBE_PAYS * (len(fresh) + _PASS_TOKENS):
        attention = _probed_attention(context, reuse, fresh)[:, stored]
    else:
        priors = [
            attention_prior(regression.moments.attention, len(text)) if regression else torch.ones(len(text))
            for text, regression in zip(texts, own, strict=True)
        ]
        attention = expected_attention(stored, length) * torch.cat(priors)

    # Attention alone chooses badly: a token that is recomputed among wrong neighbours stays wrong.
    size = errors.sqrt().mean(0).square()
    around = size + avg_pool1d(size[None], 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS)[0]
    seen = (attention * errors).mean(0)
    scores = (around / around.sum() + seen / seen.sum()).nan_to_num(0)[:before_tail]
    return Plan(
        reuse=reuse,
        recompute=[*highest(stored[:before_tail], scores, count), *stored[before_tail:].tolist()],
        reason="a template's own text costs little to compute, and much to reuse",
        reasons={text: "its route isn't trusted as far as the others" for text in context.texts if text not in states},
    )


def _correction(context: Context, text: Match, own: Regression | None) -> LinearCorrection | None:
    if text.kind == "conversation":  # it was corrected when it came in
        return None
    regression = own or context.state(RouteState, pooled_route(text)).regression
    strength = 1 if own else _BORROWED
    return LinearCorrection(regression.weights, place_features(len(text)), strength) if regression else None


def _errors(texts: list[Match], corrections: list[LinearCorrection | None], layers: int) -> Tensor:
    """Each stored token's squared error, up to a factor: [layers, tokens].

    What a correction leaves is in proportion to what it changed. Without one, a text's first tokens are worst.
    """
    known = [correction.changes.cpu() if correction else None for correction in corrections]
    measured = [changes for changes in known if changes is not None]
    usual = torch.cat(measured, 1).mean(1, keepdim=True) if measured else torch.ones(layers, 1)
    guesses = (usual * (1 + 2 * (-torch.arange(len(text)) / 16).exp()).square() for text in texts)
    return torch.cat([guess if changes is None else changes for guess, changes in zip(guesses, known, strict=True)], 1)


def _probed_attention(context: Context, reuse: list[Reuse], fresh: Tokens) -> Tensor:
    """What the prompt's last tokens pay each token, [layers, tokens]."""
    last = int((fresh >= len(context.tokens) - _QUERIES).sum())
    return context.probe_attention(reuse, fresh, range(len(context.devices)), last).mean(1)
