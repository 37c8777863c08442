"""The notebooks share one plot style, and one way to show tables and excerpts from the source."""

import io
import re
import textwrap
from collections.abc import Sequence

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import Image, Markdown, display
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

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
    "linformer": "#7b3f00",
    "linear": "#2b2b2b",
    "v3 fp8": "#5e2ca5",
    "v3 fp8 plain": "#b79ce0",
    "v3 fp8 with quantiser": "#2b2b2b",
    "fa3 fp8": "#d55e00",
}
PAPER = {"marker": "D", "markersize": 4.5, "markerfacecolor": "white", "markeredgecolor": "black", "linestyle": "none"}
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


def verdicts(gpu: str | None, *ids: str) -> Markdown:
    """Show rows of the scoreboard. Their notes stand below the table, which would otherwise be too wide to read."""
    rows = scoreboard(gpu).set_index("id").loc[list(ids)]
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


def grid_bars(
    rates: pd.DataFrame, impls: list[str], marks: dict | None = None, marks_label: str = "", names: dict = NAMES
) -> Figure:
    """Draw one panel for each head dim and mask, one bar for each implementation, and the paper's values as markers."""
    impls = [impl for impl in impls if rates[impl].notna().any()]
    head_dims = rates.index.unique("head_dim")
    figure, panels = plt.subplots(2, len(head_dims), figsize=(13, 6.4), sharey=True, sharex=True, squeeze=False)
    width, offsets = side_by_side(impls)
    for (head_dim, causal), cells in rates.groupby(["head_dim", "causal"]):
        axes = panels[int(causal), head_dims.get_loc(head_dim)]
        marked = (marks or {}).get("causal" if causal else "full", {}).get(str(head_dim), {})
        for impl, offset in offsets.items():
            x = [group + offset for group in range(len(cells))]
            axes.bar(x, cells[impl], width, color=COLOURS[impl], linewidth=0)
            axes.plot(x[: len(marked.get(impl, []))], marked.get(impl, []), **PAPER)
            for at in (at for at, rate in zip(x, cells[impl], strict=True) if pd.isna(rate)):
                axes.text(at, 5, "no result", rotation=90, ha="center", va="bottom", fontsize=6)
        axes.set_xticks(range(len(cells)), [short(n) for n in cells.index.get_level_values("seqlen")])
        axes.set_title(f"head dim {head_dim}, {'causal' if causal else 'no mask'}")
        axes.grid(axis="x", visible=False)
    plt.setp(panels[:, 0], ylabel="TFLOP/s")
    plt.setp(panels[-1], xlabel="sequence length (tokens)")
    handles: list = [Patch(color=COLOURS[impl], label=names[impl]) for impl in impls]
    handles += [Line2D([], [], label=marks_label, **PAPER)] if marks else []
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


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
    pixels = figure.canvas.get_renderer().get_text_width_height_descent(text, TITLE_FONT, ismath=False)[0]
    letters = int(0.92 * figure.bbox.width / max(pixels, 1) * len(text))
    options = [textwrap.wrap(text, width, break_on_hyphens=False) for width in range(letters // 2 + 1, letters + 2)]
    return min(options, key=len)
