"""What is read from a model's config, before or without its weights."""

from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING

from kvcomm.backends.base import GenerationDefaults
from kvcomm.errors import ModelError

_NO_STATED_LIMIT = 1 << 20


def context_length(config: Any) -> int:
    """The most tokens that kvcomm gives this model at once."""
    return int(getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or _NO_STATED_LIMIT)


def generation_defaults(model: Any) -> GenerationDefaults:
    ends, penalty = model.generation_config.eos_token_id, model.generation_config.repetition_penalty
    listed = ends if isinstance(ends, list | tuple) else [] if ends is None else [ends]
    return GenerationDefaults(frozenset(listed), float(penalty or 1))


def rope_switch(config: Any) -> int | None:
    """Under LongRoPE, the length past which every token turns at other frequencies, if the context reaches it."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # some models have settings for each kind of layer
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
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
