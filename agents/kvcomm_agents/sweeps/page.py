"""A sweep as HTML that needs no other file and runs no script."""

import json
import warnings
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from kvcomm.prompt.view import call_html
from kvcomm_agents.extras import lacking
from kvcomm_agents.sweeps.rows import Result
from kvcomm_agents.sweeps.summary import Figures, Summary
from kvcomm_agents.sweeps.tables import notes, tables

_TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)


def page(summary: Summary, results: Iterable[Result], questions: int, whole: bool) -> Iterator[str]:
    """In pieces, with the prompts of each task's first `questions`. Unless it is `whole`, it is for a notebook."""
    unplotted = lacking("plot", "matplotlib")
    if unplotted and whole:  # a file is for sharing, so it names no path of this machine
        warnings.warn(f"plots need {unplotted}", stacklevel=1)
        unplotted = "matplotlib, of the extra kvcomm[plot]."
    return _TEMPLATES.get_template("page.html.jinja").generate(
        whole=whole,
        starts=summary.starts,
        config=json.dumps(summary.starts[0].config, indent=2, ensure_ascii=False),
        tasks=[
            (name, list(tables(task)), None if unplotted else _picture(task))
            for name, task in summary.by_task().items()
        ],
        unplotted=unplotted,
        notes=notes(summary),
        results=(result for result in results if result.number <= questions),
        cut=questions if any(each.questions > questions for each in summary.figures) else None,
        call_html=call_html,
    )


def _picture(task: Sequence[Figures]) -> str:
    from kvcomm_agents.sweeps.plots import plot

    return b64encode(plot(task)).decode()
