"""Log probabilities as the API gives them."""

import re
from typing import Any

from tokenizers import Tokenizer

from kvcomm.engine.sampler import Scored

_LEAST = -9999.0  # JSON has no infinity
# In a byte-level vocabulary, a byte that prints stands for itself, and the others for the characters from U+0100 on.
_PRINTING = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTING} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(byte for byte in range(0x100) if byte not in _PRINTING)
}


def describe(backend: Tokenizer, scored: Scored) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = _bytes_of(backend, token)
        return {"token": data.decode(errors="replace"), "logprob": max(_LEAST, logprob), "bytes": list(data)}

    return {**entry(scored.token, scored.logprob), "top_logprobs": [entry(*each) for each in scored.likeliest]}


def _bytes_of(backend: Tokenizer, token: int) -> bytes:
    # Twice, because some decoders drop the space before a text's first word.
    once, twice = (backend.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    if "\ufffd" not in once:
        return str(twice[len(once) :]).encode()
    spelling = backend.id_to_token(token) or ""  # it is part of a character
    if single := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
        return bytes.fromhex(single[1])
    return bytes(map(_BYTES.__getitem__, spelling)) if set(spelling) <= _BYTES.keys() else str(once).encode()
