"""Loading a model and its tokenizer by hub id or folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from kvcomm.errors import ConfigError, ModelError, first_line

_NO_STATED_LIMIT = 1 << 20


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from. Its config and tokenizer load fast, so input can be checked before the weights."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def of(cls, name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> "ModelSource":
        folder = Path(name).expanduser()
        if not str(name).strip():
            raise ModelError("the model's name is empty")
        return cls(str(folder.resolve()) if folder.is_dir() else str(name), revision, trust_remote_code)

    def config(self) -> Any:
        return self._load(AutoConfig)

    def tokenizer(self) -> Any:
        return self._load(AutoTokenizer)

    def model(self, dtype: torch.dtype | str, device_map: Any) -> Any:
        model, info = self._load(AutoModelForCausalLM, dtype=dtype, device_map=device_map, output_loading_info=True)
        if missing := sorted(info["missing_keys"]):  # transformers has made them up at random
            raise ModelError(
                f"can't load the model {self.name!r}: it lacks {len(missing)} weights, such as {missing[0]}"
            )
        return model

    def _load(self, auto_class: Any, **options: Any) -> Any:
        with self._explained():
            return auto_class.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub, the file readers and the model's own code each have errors of their own
            if "trust_remote_code" in str(error):
                cause = "it comes with code of its own, which runs only with trust_remote_code (--trust-remote-code)"
            elif isinstance(error, OSError) and not Path(self.name).is_dir():
                cause = f"it is no folder here, and the Hugging Face hub didn't serve it ({first_line(error)})"
            else:
                cause = first_line(error)
            raise ModelError(f"can't load the model {self.name!r}: {cause}") from error


def resolve_placement(dtype: torch.dtype | str | None, device_map: Any) -> tuple[torch.dtype | str, Any]:
    """Fill in the defaults: a GPU and the checkpoint's dtype if there is one, else fp32, which every CPU runs fast."""
    if device_map is None:
        device_map = "auto" if torch.cuda.is_available() else "cpu"
    if dtype is None:
        dtype = "auto" if torch.cuda.is_available() and str(device_map) != "cpu" else torch.float32
    resolved = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if resolved not in ("auto", torch.float32, torch.bfloat16, torch.float16):
        raise ConfigError(f"unknown dtype {dtype!r}; choose from auto, float32, bfloat16, float16")
    return resolved, device_map


def context_length(config: Any) -> int:
    """The most tokens that kvcomm gives this model at once."""
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the frequencies change for every token, so no KV computed before would be valid.
        return int(rope["original_max_position_embeddings"])
    return int(getattr(config, "max_position_embeddings", None) or _NO_STATED_LIMIT)


def silence_transformers() -> None:
    """Turn off transformers' advice and progress bars, for a command that has its own output."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
