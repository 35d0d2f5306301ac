"""A reply as the API's choice: in deltas while it is decoded, or whole."""

from typing import Any
from uuid import uuid4

from tokenizers import Tokenizer

from kvcomm.engine.tasks import Generate
from kvcomm.outputs import Reply
from kvcomm.serve.logprobs import describe
from kvcomm.serve.tool_calls import ToolReader

Json = dict[str, Any]


class Choice:
    """A whole choice is the sum of its deltas, so the two can't disagree."""

    def __init__(
        self,
        index: int,
        task: Generate,
        backend: Tokenizer,
        logprobs: bool,
        tools: ToolReader | None,
        most_tools: int | None,
    ) -> None:
        self.index, self.task, self._backend = index, task, backend
        self._logprobs, self._tools, self._most_tools = logprobs, tools, most_tools
        self._begun, self._scored, self._text_tokens = False, 0, 0

    def deltas(self, piece: str, tokens: int) -> list[Json]:
        """For a piece of text that came when `tokens` had been chosen. The first token always makes one."""
        self._text_tokens = tokens if piece else self._text_tokens
        text = self._tools.push(piece) if self._tools else piece
        return [self._delta({"content": text}, tokens if text else 0)] if text or not self._begun else []

    def last_deltas(self, reply: Reply) -> list[Json]:
        text, calls = self._tools.finish() if self._tools else ("", [])
        deltas = [self._delta({"content": text}, self._text_tokens)] if text or not self._begun else []
        for index, call in enumerate(calls[: self._most_tools]):
            # Nine letters and digits, because some templates take no other id back.
            described = {"index": index, "id": uuid4().hex[:9], "type": "function", "function": call._asdict()}
            deltas.append(self._delta({"tool_calls": [described]}, 0))
        reason = "length" if reply.finish_reason != "stop" else "tool_calls" if calls else "stop"
        return [*deltas, {**self._delta({}, 0), "finish_reason": reason}]

    def whole(self, pieces: list[tuple[str, int]], reply: Reply) -> Json:
        deltas = [*(delta for piece in pieces for delta in self.deltas(*piece)), *self.last_deltas(reply)]
        text = "".join(each["delta"].get("content", "") for each in deltas)
        calls = [call for each in deltas for call in each["delta"].get("tool_calls", ())]
        message: Json = {"role": "assistant", "content": text or None if calls else text, "refusal": None}
        if calls:
            message["tool_calls"] = [{name: call[name] for name in ("id", "type", "function")} for call in calls]
        scores = [entry for each in deltas if each["logprobs"] for entry in each["logprobs"]["content"]]
        logprobs = {"content": scores, "refusal": None} if self._logprobs else None
        return {
            "index": self.index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": deltas[-1]["finish_reason"],
        }

    def _delta(self, delta: Json, tokens: int) -> Json:
        """With the log probabilities that haven't been sent, of the first `tokens`."""
        if not self._begun:
            self._begun, delta = True, {"role": "assistant", **delta}
        scores, self._scored = self.task.sampler.scores[self._scored : tokens], max(self._scored, tokens)
        logprobs = {"content": [describe(self._backend, each) for each in scores], "refusal": None} if scores else None
        return {"index": self.index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
