"""The notebooks share one plot style, and one way to show tables and excerpts from the source."""

import functools
import io
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import Image, Markdown, display
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from pygments import highlight  # type: ignore[import-untyped]
from pygments.formatters import HtmlFormatter  # type: ignore[import-untyped]
from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]

from experiments.harness.store import RESULTS
from experiments.report.claims import PAPERS
from experiments.report.scoreboard import NAMES, markdown, scoreboard, short

from . import OUTPUT, ROOT

COLOURS = {
    "standard": "#999999",
    "v1": "#e69f00",
    "v2": "#009e73",
    "v3": "#0059b3",
    "fa2": "#cc79a7",
    "flex": "#c9bd2e",
    "cudnn": "#56b4e9",
    "efficient": "#8c6d31",
    "fa3": "#d55e00",
    "fa4": "#7a0177",
    "linformer": "#7b3f00",
    "linear": "#2b2b2b",
    "v3 fp8": "#5e2ca5",
    "v3 fp8 plain": "#b79ce0",
    "v3 fp8 with quantiser": "#2b2b2b",
    "fa3 fp8": "#d55e00",
}
PAPER: dict[str, Any] = {
    "marker": "D",
    "markersize": 4.5,
    "markerfacecolor": "white",
    "markeredgecolor": "black",
    "linestyle": "none",
}
DPI = 120

sns.set_theme(style="whitegrid", rc={"figure.dpi": 100, "figure.constrained_layout.use": True}, font_scale=0.9)
TITLE_FONT = FontProperties(size=11)


class Excerpt(Markdown):
    """Source code, as Markdown and as HTML.

    JupyterLab breaks the lines of a Markdown output at any letter, so it is given HTML that scrolls instead. The
    colours come from Pygments' classes, which follow the light or dark theme.
    """

    def __init__(self, path: str, code: str, language: str) -> None:
        super().__init__(f"`{path}`\n```{language}\n{code}\n```")
        coloured = highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True))
        style = "white-space: pre; overflow-x: auto; margin: 0; padding: 8px"
        self.html = f'<p><code>{path}</code></p><div class="highlight"><pre style="{style}">{coloured}</pre></div>'

    def _repr_html_(self) -> str:
        return self.html


def excerpt(name: str) -> Markdown:
    """Show the source from the comment `[excerpt: name]` to `[end: name]`, or else to the next blank line."""
    sources = (file for folder in ("src", "experiments") for file in (ROOT / folder).rglob("*"))
    for file in (file for file in sources if file.suffix in (".py", ".cu", ".cuh")):
        _, found, rest = file.read_text(encoding="utf-8").partition(f"[excerpt: {name}]\n")
        if found:
            end = f"[end: {name}]"
            marked = rest[: rest.index(end) + len(end)] if end in rest else rest.partition("\n\n")[0]
            code = textwrap.dedent(re.sub(r".*\[(excerpt|end): .*\]\n?", "", marked)).rstrip()
            return Excerpt(file.relative_to(ROOT).as_posix(), code, "python" if file.suffix == ".py" else "c++")
    raise LookupError(f"no source file has the comment [excerpt: {name}]")


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive whole number, got {size!r}")


def shown(table: pd.DataFrame) -> Markdown:
    """Show a table, with three significant digits."""
    return Markdown(markdown(table.map(_cell)))


def _cell(value: object) -> str:
    if pd.isna(value):
        return "-"
    if isinstance(value, float):
        return f"{value:.3g}" if value < 100 else f"{value:.0f}"
    return str(value)


def extent(values: pd.Series, digits: int = 1, unit: str = "x") -> str:
    """Return the range of the values that were measured, such as "2.5-2.7x", for a title or a sentence."""
    if values.isna().all():
        return "(no result)"
    return "-".join(dict.fromkeys(f"{end:.{digits}f}" for end in (values.min(), values.max()))) + unit


@functools.lru_cache(maxsize=1)
def _scoreboard(gpu: str | None, last_change: float) -> pd.DataFrame:
    """Judging all claims takes a second, so it is repeated only when a result or a claim has changed."""
    return scoreboard(gpu).set_index("id")


def verdicts(gpu: str | None, *ids: str) -> Markdown:
    """Show rows of the scoreboard. Their notes stand below the table, which would otherwise be too wide to read."""
    last_change = max(file.stat().st_mtime for file in (*RESULTS.glob("*/*.json"), *PAPERS.glob("*.toml")))
    rows = _scoreboard(gpu, last_change).loc[list(ids)]
    cards = [card for card in rows.card.unique() if card]
    notes = [note for note in rows.note.unique() if note]
    marks = rows.note.map(lambda note: f"&nbsp;({notes.index(note) + 1})" if note and len(rows) > 1 else "")
    where = rows.card.map(lambda card: f" on {card}" if card and len(cards) > 1 else "")
    table = {
        "claim": rows.claim,
        "paper": rows.paper,
        f"ours ({cards[0]})" if len(cards) == 1 else "ours": (rows.ours + where).replace("", "-"),
        "verdict": "**" + rows.verdict + "**" + marks,
    }
    sentences = [note if note.endswith(".") else f"{note}." for note in notes]
    below = sentences if len(rows) == 1 else [f"{number}. {note}" for number, note in enumerate(sentences, 1)]
    return Markdown("\n".join([markdown(pd.DataFrame(table)), "", *below]))


def refusals(table: pd.DataFrame) -> list[Markdown]:
    """Give the reason for each implementation that has no result in some row."""
    failures = table.query("outcome != 'ok'")[["impl", "outcome"]].to_numpy()
    lines = (f"*Missing results of {NAMES.get(impl, impl)}:* {reason(outcome)}." for impl, outcome in failures)
    return [Markdown(line) for line in dict.fromkeys(lines)]


def reason(outcome: str) -> str:
    """Put a stored outcome into words for a reader, without the function, file and line of a rival's C++ error."""
    text = outcome.removeprefix("skipped: ").partition("\n")[0]
    text = re.sub(r".*\.(?:cpp|cc|cuh?|h|hpp)\W{1,3}\d+\W*", "", text).strip(" .")
    if text == "out of memory":
        return "it ran out of memory"
    if text.startswith("No available kernel"):
        return "PyTorch has no kernel of this backend for the case"
    if " is wrong: " in text:
        return "its result failed the check against float64"
    if not text or re.search(r"::|\w\(|ASSERT|CUDA error|CUDNN_|Traceback", text):
        return "it refused the case with an error of its own, which the stored table keeps"
    return text[0].lower() + text[1:] if re.match(r"[A-Z][a-z]+ ", text) else text


def legend_below(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)


def length_axis(axes: Axes, lengths: list[int], label: str = "sequence length (tokens)") -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [short(length) for length in lengths])
    axes.set_xlabel(label)


def side_by_side(impls: Sequence[str]) -> tuple[float, dict[str, float]]:
    """Return the width of a bar, and how far each implementation's stands from the middle of its group."""
    width = 0.84 / len(impls)
    return width, {impl: (place + 0.5) * width - 0.42 for place, impl in enumerate(impls)}


def save(figure: Figure, name: str, title: str, caption: str) -> None:
    """Title a figure with its finding, add the origin of its numbers, and show it. `make figures` also writes it."""
    lines = [line for text in (title, caption) for part in text.splitlines() for line in _wrapped(part, figure)]
    figure.suptitle("\n".join(lines), fontproperties=TITLE_FONT)
    # Drawing is most of a notebook's time, so the page and the file share one picture.
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=DPI, metadata={"Software": None})
    plt.close(figure)
    if OUTPUT:
        (OUTPUT / "figures").mkdir(parents=True, exist_ok=True)
        (OUTPUT / "figures" / f"{name}.png").write_bytes(picture.getvalue())
    display(Image(picture.getvalue(), width=round(figure.get_figwidth() * figure.dpi), alt=title))


def _wrapped(text: str, figure: Figure) -> list[str]:
    """Break a text into as few lines as fit the figure, of about equal length."""
    pixels = RendererAgg(1, 1, figure.dpi).get_text_width_height_descent(text, TITLE_FONT, ismath=False)[0]
    letters = int(0.92 * figure.bbox.width / max(pixels, 1) * len(text))
    options = [textwrap.wrap(text, width, break_on_hyphens=False) for width in range(letters // 2 + 1, letters + 2)]
    return min(options, key=len)
