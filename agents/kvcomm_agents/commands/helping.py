"""A subcommand's help, as plain text."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand


class Sectioned(TyperCommand):
    """Lists flags under their `rich_help_panel`, which typer by itself does only through rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict[str, list[tuple[str, str]]](list, Arguments=[], Options=[])
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
