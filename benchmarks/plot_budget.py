"""Draw docs/budget.png from the work folders of bench_budget.py. It needs matplotlib.

Usage: plot_budget.py OUTPUT.png TITLE=WORK...
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

# By a row's name: what it begins with or holds, its legend, and its style
SERIES = (
    ("by layer for vLLM", "By layer, --engine vllm", "o-C0"),
    ("by layer", "By layer, for both engines", "s-C2"),
    ("of the layers", "Layers upgraded in their order", "^C1"),
    ("", "Uniform", "D:C7"),
)


def draw(axes, title: str, work: Path) -> None:
    rows = json.loads((work / "rows.json").read_text())
    for words, legend, style in SERIES:
        own = sorted((*rows.pop(name)[:2], name) for name in list(rows) if words in name)
        axes.plot([size / 1e6 for size, _, _ in own], [kl for _, kl, _ in own], style, label=legend)
    for size, kl, name in own:
        axes.annotate(name, (size / 1e6, kl), (6, 3), textcoords="offset points", fontsize=8)
    axes.set(title=title, xlabel="MB on disk", ylabel="KL", yscale="log", xmargin=0.14)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_formatter=ticker.NullFormatter())
    axes.grid(alpha=0.3)


if __name__ == "__main__":
    output, *models = sys.argv[1:]
    figure, (panels,) = pyplot.subplots(1, len(models), figsize=(10, 4), layout="constrained", squeeze=False)
    for panel, model in zip(panels, models, strict=True):
        title, _, folder = model.partition("=")
        draw(panel, title, Path(folder))
    panels[0].legend(fontsize=8)
    figure.savefig(output, dpi=100)
