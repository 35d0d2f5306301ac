"""The project's one measure of fidelity."""

from torch import Tensor

KL_TOKENS = 32  # of a reply, over which KL is averaged


def kl_divergence(dense: Tensor, policy: Tensor) -> Tensor:
    """KL(dense ‖ policy) at temperature 1, in nats, from logits of [tokens, vocabulary]: one for each token."""
    wanted, found = dense.log_softmax(-1), policy.log_softmax(-1)
    weights = wanted.exp()
    return (weights * (wanted - found)).where(weights != 0, 0).sum(-1).clamp_min(0)
