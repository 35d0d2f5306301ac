"""Another OpenAI-compatible server, as one more method of the speed benchmark."""

from time import perf_counter
from typing import NamedTuple

import httpx

from kvcomm import KVCommError
from kvcomm.errors import first_line
from kvcomm.locations import redacted
from kvcomm.prompt.messages import Messages

_PATIENCE = 1800  # seconds


class Answer(NamedTuple):
    seconds: float
    prompt_tokens: int
    cached_tokens: int


class Peer:
    def __init__(self, url: str, model: str, key: str | None) -> None:
        self._url, self._model = url.rstrip("/"), model
        self._name = redacted(url)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._client = httpx.Client(headers=headers, timeout=_PATIENCE, trust_env=False)

    def first_token(self, messages: Messages) -> Answer:
        """It is asked for one token, so its whole answer comes with that."""
        body = {"model": self._model, "messages": messages, "max_tokens": 1, "temperature": 0}
        started = perf_counter()
        try:
            response = self._client.post(f"{self._url}/chat/completions", json=body)
            seconds = perf_counter() - started
            if not response.is_success:
                raise KVCommError(
                    f"{self._name} answered {response.status_code}: {' '.join(response.text.split()):.300}"
                )
            usage = response.json()["usage"]
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            return Answer(seconds, int(usage["prompt_tokens"]), int(cached))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise KVCommError(f"can't reach {self._name}: {first_line(error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise KVCommError(f"{self._name} gave no chat completion with `usage`") from None

    def close(self) -> None:
        self._client.close()
