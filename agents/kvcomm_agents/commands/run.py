"""`kvcomm run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kvcomm import ConfigError, InvalidRequest, KVCommConfig
from kvcomm.config import fold_keys
from kvcomm.errors import named_in_errors
from kvcomm_agents.commands import options
from kvcomm_agents.questions import Question, read_questions
from kvcomm_agents.team import Outcome, Team
from kvcomm_agents.terminal import note, show, show_calls, show_json

if TYPE_CHECKING:
    from kvcomm.hf.loading import ModelSource
    from kvcomm.policies import Policy


def run(
    config: Annotated[str, Argument(help="A team's YAML file, or the name of a shipped team, such as math.")],
    question: Annotated[str | None, Option(help="One question.")] = None,
    path: Annotated[Path | None, Option("--input", help="A JSON Lines file of questions, such as GSM8K.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Take only this many questions.")] = None,
    policy: Annotated[str | None, Option(help="dense, prefix, rotate or anchor.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The longest reply, for every agent.")] = None,
    memory: options.Memory = None,
    as_json: options.Json = False,
    model: options.Model = None,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device_map: options.DeviceMap = None,
    trust_remote_code: options.TrustRemoteCode = False,
    threshold: options.Threshold = None,
    max_anchors: options.MaxAnchors = None,
    window: options.Window = None,
) -> None:
    """Take questions through a team of agents. Flags override the team's file."""
    team = Team.find(config)
    if max_new_tokens:
        agents = tuple(agent.model_copy(update={"max_new_tokens": max_new_tokens}) for agent in team.agents)
        team = team.model_copy(update={"agents": agents})
    questions = _questions(question, path, limit)
    engine = team.engine if memory is None else KVCommConfig(**{**dict(team.engine or ()), "memory": memory})
    if (model := team.model if model is None else model) is None:
        raise ConfigError(f"{config} names no model; add a `model` key, or give --model")
    chosen = _policy(team.policy, policy, options.given(threshold=threshold, max_anchors=max_anchors, window=window))

    from kvcomm import LLMChat
    from kvcomm.hf.loading import ModelSource, silence_transformers
    from kvcomm_agents.speaking import Speaker

    silence_transformers()
    tokenizer = _check_lengths(ModelSource.of(model, revision, trust_remote_code), team, questions)
    loading = options.given(dtype=dtype, device_map=device_map, revision=revision, trust_remote_code=trust_remote_code)
    with LLMChat(model, tokenizer, config=engine, policy=chosen, **loading) as llm:
        speaker, replies = Speaker(llm, team.max_new_tokens, quiet=as_json), []
        for number, each in enumerate(questions, 1):
            if not as_json:
                show(f"Question {number} of {len(questions)}: {each.text}\n", "bold")
            with named_in_errors(each.where):
                outcome = team.run(llm, each.text, speaker)
            if as_json:
                show_json(_row(each, outcome))
            else:
                show_calls("", outcome.replies)
                replies += outcome.replies
        if len(questions) > 1 and not as_json:
            show_calls(f"Summed over {len(questions)} questions, under {llm.policy}", replies)
        if dropped := llm.engine.stats()["dropped"]:
            note(f"kvcomm: {dropped} pieces of KV couldn't be kept for reuse; a larger --memory may help")


def _questions(question: str | None, path: Path | None, limit: int | None) -> list[Question]:
    if path is not None and question is None:
        return read_questions(path, limit)
    if path is not None or question is None:
        raise InvalidRequest("give either --question TEXT or --input FILE")
    if not question.strip():
        raise InvalidRequest("--question is empty")
    return [Question(question, "--question")]


def _policy(configured: Any, name: str | None, flags: Mapping[str, Any]) -> "Policy | None":
    """The file's policy with the flags on top. Naming another policy sets the file's settings aside."""
    from kvcomm.policies.registry import resolve_policy

    if configured is None and name is None and not flags:
        return None
    settings = fold_keys(configured.items()) if isinstance(configured, Mapping) else options.given(name=configured)
    in_file = resolve_policy(settings)
    if name is not None and resolve_policy(name).name != in_file.name:
        settings = {"name": name}
    return resolve_policy({**settings, **flags})


def _check_lengths(source: "ModelSource", team: Team, questions: list[Question]) -> Any:
    """Refuse a question that can't fit, before the weights are loaded. Returns the tokenizer."""
    from kvcomm.hf.loading import context_length
    from kvcomm.prompt.codec import ChatCodec

    length, tokenizer = context_length(source.config()), source.tokenizer()
    codec = ChatCodec(tokenizer, length)
    readers = [agent for agent in team.agents if "user_question" in agent.template.placeholders]
    for question in questions:
        with named_in_errors(question.where):
            for agent in readers:
                codec.encode_chat(agent.template.fill(**team.opening_values(question.text)))
    return tokenizer


def _row(question: Question, outcome: Outcome) -> dict[str, Any]:
    calls = [
        {
            "agent": reply.report.agent,
            "policy": reply.report.policy,
            "text": reply.text,
            "finish_reason": reply.finish_reason,
            "ttft": reply.ttft,
            "prompt_tokens": reply.report.prompt_tokens,
            "exact_tokens": reply.report.exact_tokens,
            "reused_tokens": reply.report.reused_tokens,
            "computed_tokens": reply.report.computed_tokens,
        }
        for reply in outcome.replies
    ]
    return {"question": question.text, "answer": outcome.answer, "expected": question.expected, "calls": calls}
