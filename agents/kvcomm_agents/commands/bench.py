"""`kvcomm bench speed`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kvcomm import ConfigError, KVCommConfig
from kvcomm_agents.commands import options
from kvcomm_agents.terminal import note

if TYPE_CHECKING:
    from kvcomm.policies import Policy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def speed(
    policy: Annotated[
        list[str] | None, Option(help="A policy to measure; repeat it, or use commas. Default: all of them.")
    ] = None,
    agents: Annotated[int, Option(min=1, help="Each reads the input and every earlier reply.")] = 5,
    system_tokens: Annotated[int, Option(min=1, help="In each agent's own system prompt.")] = 512,
    input_tokens: Annotated[int, Option(min=1, help="In the input.")] = 1024,
    reply_tokens: Annotated[int, Option(min=1, help="In each reply.")] = 512,
    requests: Annotated[int, Option(min=1, help="How many are measured, after seeding.")] = 3,
    decode_tokens: Annotated[int, Option(min=0, help="To time decoding, in each request; 0 skips it.")] = 32,
    text: Annotated[Path | None, Option(help="A file of prose. Default: Python's language reference.")] = None,
    random_weights: Annotated[
        str | None, Option(metavar="SHAPE", help="Build a model, with no download: llama-3.1-8b or tiny.")
    ] = None,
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
    """Time to first token for a team of fully connected agents, beside stock transformers, prefix and the floor."""
    if model is not None and random_weights is not None:
        raise ConfigError("give --model or --random-weights, not both")
    config = KVCommConfig(**options.given(memory=memory))
    policies = _policies(policy, options.given(threshold=threshold, max_anchors=max_anchors, window=window))

    from kvcomm import LLMChat
    from kvcomm.hf.loading import ModelSource, context_length, resolve_placement, silence_transformers
    from kvcomm.hf.random_model import RandomSource
    from kvcomm.prompt.codec import ChatCodec
    from kvcomm_agents.bench.prose import read_prose
    from kvcomm_agents.bench.speed import SpeedBench
    from kvcomm_agents.bench.speed_report import report
    from kvcomm_agents.bench.workload import Sizes, Workload

    silence_transformers()
    placement, prose = resolve_placement(dtype, device_map), read_prose(text)
    source = (
        ModelSource.of(DEFAULT_MODEL if model is None else model, revision, trust_remote_code)
        if random_weights is None
        else RandomSource(random_weights, prose)
    )
    length, tokenizer = context_length(source.config()), source.tokenizer()
    sizes = Sizes(agents, system_tokens, input_tokens, reply_tokens, requests)
    workload = Workload.build(sizes, prose, ChatCodec(tokenizer, length))
    with LLMChat(source.model(*placement), tokenizer, config=config) as llm:
        found = SpeedBench(llm, policies, note).run(workload, decode_tokens)
        report(found, llm, {"model": source.name, "policies": list(map(str, policies)), **asdict(sizes)}, as_json)


def _policies(names: list[str] | None, flags: Mapping[str, Any]) -> list["Policy"]:
    """Each flag goes to the policies that have that setting."""
    from kvcomm.policies.registry import POLICIES, resolve_policy, settings_of

    chosen = ",".join(names or POLICIES).split(",")
    for flag in flags:
        if not any(flag in settings_of(name) for name in chosen):
            raise ConfigError(f"--{flag.replace('_', '-')} is a setting of no policy that is being measured")
    return [
        resolve_policy({"name": name, **{flag: flags[flag] for flag in flags if flag in settings_of(name)}})
        for name in chosen
    ]
