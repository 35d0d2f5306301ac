"""What is read from a model's config, before or without its weights."""

from math import inf
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING

from kvcomm.backends.base import GenerationDefaults
from kvcomm.errors import ModelError

_NO_STATED_LIMIT = 1 << 20


def context_length(config: Any) -> int:
    """The most tokens that kvcomm gives this model at once."""
    text = config.get_text_config(decoder=True)
    stated = int(getattr(text, "max_position_embeddings", None) or _NO_STATED_LIMIT)
    # Users turn YaRN on by its own settings, and leave the stated length as it was.
    yarn = [each for each in _rope_settings(config) if each.get("rope_type") == "yarn" and each.get("factor")]
    lengths = (each["factor"] * (each.get("original_max_position_embeddings") or stated) for each in yarn)
    return max(stated, int(min(lengths, default=0)))


def generation_defaults(model: Any) -> GenerationDefaults:
    config = model.generation_config
    ends = config.eos_token_id
    listed = ends if isinstance(ends, list | tuple) else [] if ends is None else [ends]
    banned = [each for each in config.bad_words_ids or () if len(each) > 1 or each[0] not in listed]
    banned += ([each] for each in config.suppress_tokens or ())
    biased = config.sequence_bias.items() if isinstance(config.sequence_bias, dict) else config.sequence_bias or ()
    biases = (*((tuple(tokens), float(bias)) for tokens, bias in biased), *((tuple(each), -inf) for each in banned))
    return GenerationDefaults(
        frozenset(listed),
        float(config.repetition_penalty or 1),
        int(config.top_k or 0),
        float(config.min_p or 0),
        biases,
        tuple(config.begin_suppress_tokens or ()),
        *(int(each or 0) for each in (config.min_new_tokens, config.min_length, config.no_repeat_ngram_size)),
    )


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict)]  # some have them for each kind of layer


def rope_switch(config: Any) -> int | None:
    """Under LongRoPE, the length past which every token turns at other frequencies, if the context reaches it."""
    for each in _rope_settings(config):
        if each.get("rope_type") == "longrope":
            switch = int(each["original_max_position_embeddings"])
            return switch if switch < context_length(config) else None
    return None


def other_kind(config: Any) -> str | None:
    """What the model is, if its config shows that it is no causal language model."""
    if config.is_encoder_decoder:
        return "an encoder-decoder"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "an encoder"
    return None


def check_causal(model: Any) -> None:
    name = type(model).__name__
    if not callable(getattr(model, "can_generate", None)):
        raise ModelError(f"expected a hub id, a folder or a transformers model, got {name}")
    if kind := other_kind(model.config):
        raise ModelError(f"{name} isn't a causal language model: it is {kind}")
    if not model.can_generate():
        raise ModelError(f"{name} isn't a causal language model; load it with AutoModelForCausalLM")
