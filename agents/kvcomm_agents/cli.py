"""The `kvcomm` command. Each subcommand imports torch only once its cheap checks have passed."""

import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from kvcomm import KVCommError
from kvcomm_agents.commands.cache import app as cache
from kvcomm_agents.commands.check import check
from kvcomm_agents.commands.clients import clients
from kvcomm_agents.commands.demo import demo
from kvcomm_agents.commands.quality import quality
from kvcomm_agents.commands.replay import replay
from kvcomm_agents.commands.run import run
from kvcomm_agents.commands.serve import serve
from kvcomm_agents.commands.speed import speed
from kvcomm_agents.commands.store import store
from kvcomm_agents.commands.sweep import report, sweep
from kvcomm_agents.terminal import note

app = typer.Typer(help="Run, serve and measure teams of LLM agents that share KV cache.", add_completion=False)
bench = typer.Typer(help="Benchmarks.")
app.command()(run)
app.command()(serve)
app.command()(demo)
app.command()(check)
app.add_typer(cache, name="cache")
app.add_typer(bench, name="bench")
bench.command()(speed)
bench.command()(quality)
bench.command()(sweep)
bench.command()(report)
bench.command()(replay)
bench.command()(store)
bench.command("serve")(clients)


def _show_version(wanted: bool) -> None:
    if wanted:
        print("kvcomm", version("kvcomm"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> int:
    """A user's mistake is one line on standard error, and a status that isn't 0."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments in ([], ["bench"], ["cache"]):
        arguments = [*arguments, "--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"kvcomm: {message}")
            return int(typer.main.get_command(app).main(arguments, "kvcomm", standalone_mode=False) or 0)
    except KVCommError as error:
        note(f"kvcomm: {error}")
        return 1
    except typer.TyperException as error:
        note(f"kvcomm: {error.format_message()}")
        return 2
