"""A task's figures as a picture."""

from collections.abc import Callable, Sequence
from io import BytesIO
from operator import attrgetter

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kvcomm_agents.estimates import Estimate
from kvcomm_agents.sweeps.summary import Figures


def plot(task: Sequence[Figures]) -> bytes:
    """SVG, with a bar for each team and policy in each panel."""
    metric = next((name for each in task for name in each.scores), None)
    panels: dict[str, Callable[[Figures], Estimate | None]] = {
        **({metric: lambda each: each.scores.get(metric)} if metric else {}),
        "same answer": attrgetter("same_answer"),
        "first tokens, s": attrgetter("ttft"),
        "last agent's first token, s": attrgetter("last_ttft"),
    }
    policies, several = list(dict.fromkeys(each.policy for each in task)), len({each.team for each in task}) > 1
    figure = Figure(figsize=(10, 0.8 + 0.32 * len(task)), layout="constrained")
    for axes, (title, estimate) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        for row, each in enumerate(task):
            if found := estimate(each):
                axes.barh(-row, found.value, xerr=found.arms, color=f"C{policies.index(each.policy) % 10}", capsize=2)
        axes.set_title(title, size=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        if not title.endswith(", s"):
            axes.set_xlim(0, 1)
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    labels = [f"{each.team.partition(', ')[2]}: {each.policy}" if several else each.policy for each in task]
    figure.axes[0].set_yticks([-row for row in range(len(task))], labels, parse_math=False)
    figure.savefig(picture := BytesIO(), format="svg", metadata={"Date": None})
    return picture.getvalue()
