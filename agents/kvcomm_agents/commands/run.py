"""`kvcomm run`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kvcomm import ConfigError, InvalidRequest, KVCommConfig
from kvcomm.config import fold_keys
from kvcomm.errors import named_in_errors
from kvcomm_agents.commands import options
from kvcomm_agents.commands.policies import read_policy
from kvcomm_agents.questions import Question, read_questions
from kvcomm_agents.team import Outcome, Team
from kvcomm_agents.terminal import note, show, show_audits, show_calls, show_json

if TYPE_CHECKING:
    from kvcomm.engine.engine import Stats
    from kvcomm.policies import Policy


def run(
    config: Annotated[str, Argument(help="A team's YAML file, or the name of a shipped team, such as math.")],
    question: Annotated[str | None, Option(help="One question.")] = None,
    path: Annotated[Path | None, Option("--input", help="A JSON Lines file of questions, such as GSM8K.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Take only this many questions.")] = None,
    policy: Annotated[
        str | None,
        Option(help="learned (the default), prefix, dense, rotate, anchor, cacheblend, epic or qcfuse."),
    ] = None,
    max_kl: options.MaxKL = None,
    state: Annotated[
        Path | None, Option(help="A file of learned state: loaded if it is there, and saved at the end.")
    ] = None,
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
    flags = options.given(max_kl=max_kl, threshold=threshold, max_anchors=max_anchors, window=window)
    chosen = _policy(team.policy, policy, flags)
    if state and not os.path.isdir(state.parent):
        raise ConfigError(f"--state must be in a folder that exists; got {state}")

    from kvcomm import LLMChat
    from kvcomm.hf.loading import ModelSource, silence_transformers
    from kvcomm_agents.lengths import check_lengths
    from kvcomm_agents.speaking import Speaker

    silence_transformers()
    tokenizer = check_lengths(
        ModelSource.of(model, revision, trust_remote_code), team, ((each.where, each.text) for each in questions)
    )
    loading = options.given(dtype=dtype, device_map=device_map, revision=revision, trust_remote_code=trust_remote_code)
    with LLMChat(model, tokenizer, config=engine, policy=chosen, **loading) as llm:
        if state and os.path.exists(state):
            llm.engine.load(state)
        speaker, replies = Speaker(llm, team.max_new_tokens, quiet=as_json), []
        for number, each in enumerate(questions, 1):
            if not as_json:
                show(f"Question {number} of {len(questions)}: {each.text}\n", "bold")
            with named_in_errors(each.where):
                outcome = team.run(llm, each.text, speaker)
            llm.engine.drain()  # so that the next question gains from the audits, and they delay none of its tokens
            if as_json:
                show_json(_row(each, outcome, llm.engine.stats()))
            else:
                show_calls("", outcome.replies)
                replies += outcome.replies
        if len(questions) > 1 and not as_json:
            show_calls(f"Summed over {len(questions)} questions, under {llm.policy}", replies)
        if not as_json:
            show_audits(llm.engine.stats())
        if state:
            llm.engine.save(state)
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
    typed = {} if name is None else read_policy(name)
    if typed and resolve_policy(typed).name != in_file.name:
        settings = {}
    return resolve_policy({**settings, **flags, **typed})


def _row(question: Question, outcome: Outcome, stats: "Stats") -> dict[str, Any]:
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
    audited = {key: value for key, value in stats.items() if key.startswith("audit")}
    return {
        "question": question.text,
        "answer": outcome.answer,
        "expected": question.expected,
        "calls": calls,
        **audited,
    }
