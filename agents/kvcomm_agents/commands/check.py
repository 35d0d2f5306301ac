"""`kvcomm check`."""

from typing import Annotated

from typer import Argument

from kvcomm_agents.commands import options
from kvcomm_agents.terminal import show_json


def check(
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    as_json: options.Json = False,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device_map: options.DeviceMap = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Whether and how a model's KV can be moved, what it costs for each token, and which policies apply."""
    from kvcomm.backends.hf.loading import ModelSource, resolve_placement, silence_transformers
    from kvcomm_agents.findings import describe
    from kvcomm_agents.findings_report import show_findings

    silence_transformers()
    placement, source = resolve_placement(dtype, device_map), ModelSource.of(model, revision, trust_remote_code)
    source.config()  # so that a model of another kind is refused as that, whatever its tokenizer
    tokenizer = source.tokenizer()
    (show_json if as_json else show_findings)({"model": model, **describe(source.model(*placement), tokenizer)})
