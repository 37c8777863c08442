"""These are the playground's controls, and the views that follow them.

Only the controls are widgets. The views are ordinary outputs, so a saved notebook keeps the last ones.
"""

from dataclasses import asdict, replace
from typing import Any

import ipywidgets as widgets  # type: ignore[import-untyped]
import pandas as pd
from IPython import get_ipython
from IPython.display import HTML, DisplayHandle, DisplayObject, Image, Markdown, display

from experiments.report.scoreboard import short
from experiments.v2.tile_model import CARDS, MASKS, V2_CACHED, Setting, costs

from .common import shown
from .playground_lessons import LESSONS, Lesson
from .playground_plots import LENGTHS, png, size

BLOCKS = {str(2**power): 2**power for power in range(4, 11)}
SLIDERS = {  # Each field has a label, and its values by name.
    "seqlen": ("length N", {short(length): length for length in LENGTHS}),
    "head_dim": ("head dim d", {str(dim): dim for dim in (32, 64, 128, 256)}),
    "sram_kb": ("SRAM M", {f"{kb} KB": kb for kb in (16, 32, 64, 96, 128, 192, 256, 384, 512)}),
    "block_q": ("tile: queries Br", BLOCKS),
    "block_k": ("tile: keys Bc", BLOCKS),
}


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def summary(setting: Setting) -> pd.DataFrame:
    card = CARDS[setting.card]
    rows = [
        {
            "one head": name,
            "HBM traffic": size(cost.moved),
            "GFLOPs": _number(cost.flops / 1e9),
            "FLOPs a byte": _number(cost.intensity),
            "limit": "HBM" if cost.intensity < card.ridge else "tensor cores",
            "µs at best": _number(cost.microseconds(card)),
        }
        for name, cost in costs(setting).items()
    ]
    return pd.DataFrame(rows)


def before_and_after(lesson: Lesson) -> pd.DataFrame:
    before, after = (summary(setting).set_index("one head") for setting in (lesson.start, lesson.end))
    return before.where(before == after, before + " → " + after).reset_index()


def described(setting: Setting) -> str:
    tiles = "tiles of {} queries x {} keys".format(*setting.tile) + " by the paper's rule" * setting.by_rule
    shape = f"N {short(setting.seqlen)}, d {setting.head_dim}, mask {setting.mask}"
    return f"{shape}, {setting.sram_kb} KB of SRAM, {tiles}, {setting.card}"


def headline(setting: Setting) -> str:
    """Say in HTML what the tiles save, or that they do not fit. It sets no colour, so it suits any theme."""
    if not setting.fits:
        cure = "smaller tiles" if replace(setting, by_rule=True).fits else "more SRAM, or a smaller head dim"
        fault = f"A tile needs {size(sum(setting.on_chip.values()))}, and does not fit in {setting.sram_kb} KB"
        return f"<b>⚠ {fault}: neither v1 nor v2 could run. Take {cure}.</b>"
    found = costs(setting)
    v1, v2, cached = (_number(100 * found[name].moved / found["standard"].moved) for name in ("v1", "v2", V2_CACHED))
    return f"The tiles fit. <b>v1 moves {v1}%</b> of standard attention's bytes, <b>v2 {v2}%</b> ({cached}% with L2)."


def views(setting: Setting) -> list[DisplayObject]:
    words = HTML(f"<p>{described(setting)}.<br>{headline(setting)}</p>")
    return [words, Image(png(setting), format="png"), shown(summary(setting))]


class Playground:
    """This shows a control for each field of a Setting, and below them the views that follow them."""

    def __init__(self, start: Setting) -> None:
        look = {"style": {"description_width": "100px"}, "layout": {"width": "auto"}}
        self.controls = {
            name: widgets.SelectionSlider(description=label, options=options, continuous_update=False, **look)
            for name, (label, options) in SLIDERS.items()
        }
        self.controls["by_rule"] = widgets.Checkbox(description="tile by the paper's rule", **look)
        self.controls["mask"] = widgets.Dropdown(description="mask", options=list(MASKS), **look)
        self.controls["card"] = widgets.Dropdown(description="card", options=list(CARDS), **look)
        self.lesson = widgets.Dropdown(description="things to try", options=["(free play)", *LESSONS], **look)
        self.advice = widgets.HTML()
        columns = {"grid_template_columns": "repeat(auto-fit, minmax(300px, 1fr))", "max_width": "1150px"}
        grid = widgets.GridBox([*self.controls.values(), self.lesson], layout=columns)

        self._showing = False
        self._move_controls(start)
        display(widgets.VBox([grid, self.advice]))
        self._outputs: list[DisplayHandle] = [display(view, display_id=True) for view in views(start)]
        for control in self.controls.values():
            control.observe(self._moved, "value")
        self.lesson.observe(self._chosen, "value")

    def show(self, setting: Setting) -> None:
        """Put every control at this setting, and draw once."""
        self._move_controls(setting)
        for output, view in zip(self._outputs, views(setting), strict=True):
            output.update(view)

    def _move_controls(self, setting: Setting) -> None:
        values = asdict(setting)
        if setting.by_rule:
            values["block_q"], values["block_k"] = setting.tile
        for name, (_, options) in SLIDERS.items():
            if values[name] not in options.values():
                raise ValueError(f"the slider for {name} takes {list(options.values())}, got {values[name]}")
        self._showing = True
        try:
            for name, value in values.items():
                self.controls[name].value = value
        finally:
            self._showing = False
        self.controls["block_q"].disabled = self.controls["block_k"].disabled = setting.by_rule

    def _moved(self, _: Any) -> None:
        if not self._showing:
            self.show(Setting(**{name: control.value for name, control in self.controls.items()}))

    def _chosen(self, _: Any) -> None:
        lesson = LESSONS.get(self.lesson.value)
        self.advice.value = f'<p style="line-height: 1.5"><b>{lesson.action}</b> {lesson.point}</p>' if lesson else ""
        if lesson:
            self.show(lesson.start)


def attended() -> bool:
    """Return whether a person runs this cell. Papermill and nbconvert tell the kernel that nobody can answer it."""
    kernel = getattr(get_ipython(), "kernel", None)
    return kernel is not None and kernel.get_parent()["content"].get("allow_stdin", False)


def play(start: Setting) -> None:
    """Show the controls, or a still view in a batch run.

    Widgets do not work on a stored page, and their random ids would change the file at every run.
    """
    if attended():
        Playground(start)
    else:
        display(Markdown("*For the controls, run this notebook in JupyterLab (`make lab`).*"), *views(start))
