"""Telling one model from another by what it computes, whatever its name."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from accelerate.utils import has_offloaded_params
from torch import Tensor

from kvcomm.backends.hf.adapters import adapter_parameters
from kvcomm.backends.hf.weights import is_offloaded, weights
from kvcomm.cache.layout import KVLayout, tensor_digest

# Settings that change what the same weights compute. A list, because releases of transformers add and rename others.
_SETTINGS = (
    *("model_type", "hidden_act", "hidden_activation", "activation_function", "num_attention_heads"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "clip_qkv", "use_parallel_residual"),
    *("attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier", "embedding_multiplier"),
    *("residual_multiplier", "num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
)


def model_id(model: Any, fingerprinted: str) -> str:
    """For a store's keys: the `fingerprint` of the weights, with the settings that change KV."""
    config = model.config.get_text_config(decoder=True)
    found = ((name, getattr(config, name, None)) for name in _SETTINGS)
    settings = [(name, float(value) if isinstance(value, int) else value) for name, value in found if value is not None]
    return hashlib.sha256(repr((fingerprinted, settings)).encode()).hexdigest()


def fingerprint(model: Any, layout: KVLayout) -> str:
    """A hash of every weight but the adapters', the dtype, the rotations and the windows."""
    adapters = adapter_parameters(model)
    return _hash(model, weights(model, lambda weight: id(weight) not in adapters), layout)


def fingerprints_v1(model: Any, layout: KVLayout) -> Iterator[str]:
    """As in state files of version 1: with all adapters, and of an offloaded weight, only the shape."""
    yield _hash(model, model.named_parameters(), layout)
    if is_offloaded(model):  # after a pass, each offloaded module has a parameter of its own, even for a tied weight
        named: dict[object, tuple[str, Tensor]] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            offloaded = has_offloaded_params(model.get_submodule(name.rpartition(".")[0]))
            named.setdefault(name if offloaded else id(weight), (name, weight.to("meta") if offloaded else weight))
        yield _hash(model, named.values(), layout)


def _hash(model: Any, named: Iterable[tuple[str, Tensor]], layout: KVLayout) -> str:
    digest = hashlib.sha256()
    # Of a name, only the layer's number: a release of transformers or a wrapper may change the rest.
    digests = ((re.findall(r"\.\d+\.", name), tensor_digest(weight)) for name, weight in named)
    found = (getattr(module, "attention_scaling", 1) for module in model.modules())  # as YaRN has
    scales = {f"{scale:.4f}" for scale in found if isinstance(scale, int | float)}
    digest.update(repr((sorted(digests), sorted(scales))).encode())
    for layer in layout.layers:
        digest.update(repr(layer.window).encode())
        for rotation in (tensor.rotation for tensor in layer.tensors):
            # Rounded, because the frequencies are computed, and their last bit depends on the processor.
            turns = rotation and (rotation.interleaved, [f"{each:.2e}" for each in rotation.inv_freq.tolist()])
            digest.update(repr(turns).encode())
    return digest.hexdigest()
