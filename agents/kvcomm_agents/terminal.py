"""What the command shows. Questions and replies stay text: no markup, and no control characters."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from kvcomm.engine.engine import Stats
    from kvcomm.engine.results import Reply

ROW_VERSION = 1
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, and whatever the terminal's encoding lacks."""
    text = _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(text: str, style: str = "", end: str = "\n") -> None:
    Console().print(Text(printable(text), style), end=end, soft_wrap=True)


def note(text: str) -> None:
    """One line on standard error, so that standard output holds only results."""
    print(" ".join(printable(text).splitlines()), file=sys.stderr, flush=True)


def show_json(row: Mapping[str, Any]) -> None:
    print(json.dumps({"version": ROW_VERSION, **row}), flush=True)


def show_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(Text(column), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if title:
        show(title, "bold")
    Console().print(table)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.1f} ms"


def show_calls(title: str, replies: Sequence["Reply"]) -> None:
    """A row for each agent, summed over its calls."""

    def row(name: str, calls: Sequence["Reply"]) -> list[str]:
        reports = [call.report for call in calls]
        counts = [(report.exact_tokens, report.reused_tokens, report.computed_tokens) for report in reports]
        reusing = sum(report.reused_tokens > 0 for report in reports)
        return [
            name,
            *(f"{sum(column):,}" for column in zip(*counts, strict=True)),
            f"{reusing} of {len(calls)}",
            milliseconds(sum(call.ttft for call in calls)),
        ]

    agents = dict.fromkeys(reply.report.agent for reply in replies)
    rows = [row(agent, [reply for reply in replies if reply.report.agent == agent]) for agent in agents]
    columns = ["agent", "exact", "reused", "computed", "calls that reused", "time to first token"]
    show_table(title, columns, [*rows, row("all", replies)])


def show_audits(stats: "Stats") -> None:
    """What the audits found on each route, if there were any."""

    def row(route: str, found: Mapping[str, Any]) -> list[str]:
        kl, top_token = found["audited_kl"], found["audited_top_token"]
        return [route, str(found["audits"]), *(["", ""] if kl is None else [f"{kl:.4f}", f"{top_token:.1%}"])]

    if stats["audits"]:
        rows = [row(f"{each['producer']} to {each['reader']}, {each['slot']}", each) for each in stats["routes"]]
        title = f"Audited against the dense model, in {stats['audit_seconds']:.1f} s after the replies"
        show_table(title, ["route", "audits", "mean KL", "same top token"], [*rows, row("all, in this run", stats)])
