"""`kvcomm serve`."""

import ipaddress
import os
import re
import sys
from pathlib import Path
from typing import Annotated

from loguru import logger
from typer import Option

from kvcomm import ConfigError, KVCommConfig
from kvcomm.serve.settings import ServerSettings
from kvcomm_agents.commands import options
from kvcomm_agents.policies import chosen_policy
from kvcomm_agents.terminal import note

_ACCESS = "Access"


def serve(
    model: options.Model = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    alias: Annotated[
        list[str] | None, Option(help="Another name that the model answers to; '*' is any. Repeat it.")
    ] = None,
    policy: Annotated[
        str | None, Option(help="The default, such as prefix or epic:tokens=8. Default: learned.")
    ] = None,
    max_kl: options.MaxKL = None,
    max_calls: Annotated[int, Option(min=1, help="Waiting and running together; one more gets 429.")] = 64,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The longest reply. Default: as the context allows.")
    ] = None,
    config: Annotated[Path | None, Option(help="A YAML file of engine settings.")] = None,
    memory: options.Memory = None,
    store: options.Store = None,
    state: Annotated[
        Path | None, Option(help="A file of learned state: loaded if it is there, and saved at the end.")
    ] = None,
    grace: Annotated[int, Option(min=1, help="Seconds that a shutdown gives calls to end, and then audits.")] = 60,
    api_key: Annotated[
        list[str] | None,
        Option(envvar="KVCOMM_API_KEYS", help="Each is a tenant. Repeat it, or use commas.", rich_help_panel=_ACCESS),
    ] = None,
    admin_key: Annotated[
        list[str] | None,
        Option(envvar="KVCOMM_ADMIN_KEYS", help="One that also controls the cache.", rich_help_panel=_ACCESS),
    ] = None,
    log_prompts: Annotated[bool, Option("--log-prompts", help="Write every call's messages to the log.")] = False,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device_map: options.DeviceMap = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Serve a model behind OpenAI's chat API, so that any agent framework shares KV by changing its base URL."""
    options.require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    name = options.DEFAULT_MODEL if model is None else model
    settings = ServerSettings(
        names=tuple(dict.fromkeys([name, *(alias or ())])),
        api_keys=_keys(api_key, "KVCOMM_API_KEYS"),
        admin_keys=_keys(admin_key, "KVCOMM_ADMIN_KEYS"),
        max_calls=max_calls,
        max_new_tokens=max_new_tokens,
        log_prompts=log_prompts,
    )
    engine = options.engine_config(KVCommConfig.from_yaml(config) if config else None, memory, store)
    if state and not os.path.isdir(state.parent):
        raise ConfigError(f"--state must be in a folder that exists; got {state}")

    from kvcomm.serve.listening import serve, take_port, url_of

    with take_port(host, port) as listener:
        from kvcomm.serve.app import create_app

        chosen = chosen_policy(None, policy, options.given(max_kl=max_kl))
        if not (
            settings.api_keys or settings.admin_keys or ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        ):
            note("kvcomm: without --api-key, all who can reach this address share one cache, and control it")
        logger.remove()
        logger.add(sys.stderr, level="INFO", format="{time:YYYY-MM-DD HH:mm:ss} {level} {message}", diagnose=False)
        logger.enable("kvcomm")
        with options.open_chat(
            name, revision, dtype, device_map, trust_remote_code, config=engine, policy=chosen
        ) as llm:
            if state and os.path.exists(state):
                llm.engine.load(state)
            serve(create_app(llm, settings), listener, grace, lambda: note(f"serving {name} at {url_of(listener)}"))
            if state or (engine and engine.store):
                llm.engine._worker.drain(timeout=grace)
            if state:
                llm.engine._save(state)


def _keys(given: list[str] | None, variable: str) -> tuple[str, ...]:
    """One that came out empty, as from a shell variable that isn't set, mustn't leave the server open."""
    keys = tuple(key for text in given or () for key in re.findall(r"[^\s,]+", text))
    if not keys and (given or variable in os.environ):
        raise ConfigError(f"a key is empty, in its flag or in {variable}")
    return keys
