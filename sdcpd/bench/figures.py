"""What a suite returns, and how that is printed."""

from typing import Any

from sdcpd.bench.estimate import Estimate

# By name. Every ratio is an Estimate, and None stands for what could not be timed.
Figures = dict[str, Estimate | float | None]
MEGABYTE = 1e6


def figures_as_json(figures: Figures) -> dict[str, Any]:
    """Gives each figure as a number under its name, and its interval apart under the same."""
    estimates = {name: each for name, each in figures.items() if isinstance(each, Estimate)}
    return {
        **figures,
        **{name: each.value for name, each in estimates.items()},
        "intervals": {name: each.interval for name, each in estimates.items()},
        "pairs": {name: each.pairs for name, each in estimates.items()},
    }


def figures_as_text(figures: Figures) -> str:
    def shown(figure: Estimate | float | None) -> str:
        if isinstance(figure, Estimate):
            return f"{figure.shown()}, n = {figure.pairs}"
        return "-" if figure is None else f"{figure:.2f}"

    width = max(map(len, figures))
    return "\n".join(f"{name:<{width}}  {shown(figure)}" for name, figure in figures.items())
