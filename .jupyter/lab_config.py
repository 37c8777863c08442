"""`make lab` starts JupyterLab with these settings.

overrides.json also renders Markdown pages, and turns autosave off so that reading a notebook changes no tracked file.
"""

import warnings
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WIDGET = "application/vnd.jupyter.widget-view+json"


def drop_widgets(model: dict[str, Any], **_: Any) -> None:
    """Save a sentence in place of each widget. A widget dies with its kernel, and would reopen as an error."""
    if model["type"] != "notebook":
        return
    model["content"]["metadata"].pop("widgets", None)
    for cell in model["content"]["cells"]:
        for output in cell.get("outputs", []):
            if WIDGET in output.get("data", {}):
                output["data"] = {"text/markdown": "*Choose Run > Run All Cells to get the controls back.*"}


c = get_config()  # type: ignore[name-defined]  # noqa: F821
c.ServerApp.root_dir = str(HERE.parent)
c.LabApp.default_url = "/lab/tree/notebooks/0-start.ipynb"
c.LabApp.app_settings_dir = str(HERE)
c.FileContentsManager.pre_save_hook = drop_widgets
warnings.filterwarnings("ignore", "Overriding existing pre_save_hook")  # Jupyter says this of any configured hook.
