"""`kvcomm run`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from kvcomm import ConfigError, InvalidRequest
from kvcomm_agents.answers import FORMS
from kvcomm_agents.commands import options
from kvcomm_agents.policies import chosen_policy
from kvcomm_agents.sandbox import sandbox_for
from kvcomm_agents.tasks import TASKS, find_task
from kvcomm_agents.tasks.base import Question
from kvcomm_agents.tasks.selection import Selection
from kvcomm_agents.teams.meeting import Outcome, explain, meet
from kvcomm_agents.teams.team import Team
from kvcomm_agents.terminal import CallTotals, note, show, show_audits, show_json

if TYPE_CHECKING:
    from kvcomm.engine.engine import Stats


def run(
    config: Annotated[str, Argument(help="A team's YAML file, or the name of a shipped team, such as math.")],
    question: Annotated[str | None, Option(help="One question.")] = None,
    path: Annotated[Path | None, Option("--input", help="A CSV or JSON Lines file of questions.")] = None,
    task: Annotated[str, Option(help=f"The file's format: {', '.join(TASKS)}.")] = "own",
    limit: Annotated[int | None, Option(min=1, help="Take only this many questions.")] = None,
    policy: Annotated[
        str | None,
        Option(help="learned (the default), prefix, dense, rotate, anchor, cacheblend, epic or qcfuse."),
    ] = None,
    max_kl: options.MaxKL = None,
    state: Annotated[
        Path | None, Option(help="A file of learned state: loaded if it is there, and saved at the end.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = None,
    run_code: options.RunCode = False,
    memory: options.Memory = None,
    store: options.Store = None,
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
    team = Team.find(config).with_limit(max_new_tokens)
    questions = _questions(question, path, task, limit)
    engine = options.engine_config(team.engine, memory, store)
    sandbox = sandbox_for(team.runs_code, run_code, "--run-code")
    if (model := team.model if model is None else model) is None:
        raise ConfigError(f"{config} names no model; add a `model` key, or give --model")
    flags = options.given(max_kl=max_kl, threshold=threshold, max_anchors=max_anchors, window=window)
    chosen = chosen_policy(team.policy, policy, flags)
    if state and not os.path.isdir(state.parent):
        raise ConfigError(f"--state must be in a folder that exists; got {state}")

    from kvcomm.hf.loading import ModelSource, silence_transformers
    from kvcomm_agents.teams.lengths import check_lengths
    from kvcomm_agents.teams.speaking import Speaker

    silence_transformers()
    tokenizer = check_lengths(
        ModelSource.of(model, revision, trust_remote_code), team, ((each.where, each.text) for each in questions)
    )
    loading, failed = (model, revision, dtype, device_map, trust_remote_code), False
    with options.open_chat(*loading, tokenizer=tokenizer, config=engine, policy=chosen) as llm:
        if state and os.path.exists(state):
            llm.engine.load(state)
        speaker, totals = Speaker(llm, team.max_new_tokens, quiet=as_json), CallTotals()
        for number, each in enumerate(questions, 1):
            if not as_json:
                show(f"Question {number} of {len(questions)}: {each.text}\n", "bold")
            try:
                outcome, error = meet(team, llm, each.text, speaker, sandbox), None
            except Exception as cause:
                if isinstance(cause, BrokenPipeError):
                    raise
                outcome, error, failed = Outcome("", []), explain(cause), True
                note(f"kvcomm: {each.where}: {error}")
            llm.engine.drain()  # so that the next question gains from the audits, and they delay none of its tokens
            if as_json:
                show_json(_row(each, outcome, error, llm.engine.stats()))
            elif not error:
                if team.vote:
                    show(f"The vote: {FORMS[team.vote](outcome.answer) or 'no answer'}\n", "bold")
                CallTotals(outcome.replies).show()
                totals.add(outcome.replies)
        if len(questions) > 1 and not as_json:
            totals.show(f"Summed over {len(questions)} questions, under {llm.policy}")
        if not as_json:
            show_audits(llm.engine.stats())
        if state:
            llm.engine.save(state)
        if dropped := llm.engine.stats()["dropped"]:
            note(f"kvcomm: {dropped} pieces of KV couldn't be kept for reuse; a larger --memory may help")
    if failed:
        raise Exit(1)


def _questions(question: str | None, path: Path | None, task: str, limit: int | None) -> Selection | list[Question]:
    if path is not None and question is None:
        return Selection(find_task(task), path, limit)
    if path is not None or question is None:
        raise InvalidRequest("give either --question TEXT or --input FILE")
    if not question.strip():
        raise InvalidRequest("--question is empty")
    return [Question(question, "--question")]


def _row(question: Question, outcome: Outcome, error: str | None, stats: "Stats") -> dict[str, Any]:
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
        "expected": question.expected[0] if question.expected else None,
        "error": error,
        "calls": calls,
        **audited,
    }
