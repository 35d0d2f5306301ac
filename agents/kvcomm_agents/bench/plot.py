"""The benchmarks' pictures."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from kvcomm import ConfigError
from kvcomm_agents.bench.quality_report import Summary
from kvcomm_agents.bench.speed_report import Row

_FORMATS = (".png", ".svg", ".pdf")
_EXACT = 1e-4  # the KL below which the axis is linear, so that an exact policy has a place on it


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot must end in {', '.join(_FORMATS)}; got {path}")
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"--plot must be a file in a folder that exists; got {path}")


def plot_quality(summaries: Sequence[Summary], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for each, marker in zip(summaries, "os^Dv<>PX*" * len(summaries), strict=False):
        ttft, kl = each.figures["ttft"], each.figures["kl"]
        axes.errorbar(ttft.value, kl.value, kl.arms, ttft.arms, fmt=marker, capsize=2, label=each.policy)
    if min(each.figures["kl"].low for each in summaries) < _EXACT:
        axes.set_yscale("symlog", linthresh=_EXACT)
    else:
        axes.set_yscale("log")
    slowest = max(each.figures["ttft"].high for each in summaries)
    axes.set(xlabel="median time to first token, s", ylabel="mean KL from the stock model", xlim=(0, 1.1 * slowest))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    _save(figure, path)


def plot_speed(rows: Sequence[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    methods = list(dict.fromkeys(row.method for row in rows if row.method != "floor"))
    agents, width = [row.agent for row in rows if row.method == methods[0]][:-1], 0.9 / len(methods)
    for index, method in enumerate(methods):
        seconds = [row.ttft for row in rows if row.method == method][:-1]
        places = [at + (index - (len(methods) - 1) / 2) * width for at in range(len(agents))]
        axes.bar_label(axes.bar(places, seconds, width, label=method), fmt="%#.3g", fontsize=min(7, 28 / len(methods)))
    axes.set_xticks(range(len(agents)), [f"agent {agent}" for agent in agents])
    axes.set_ylabel("median time to first token, s")
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise ConfigError(f"can't write {path}: {error.strerror}") from None
