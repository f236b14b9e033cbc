"""A Jupyter Server extension that saves each of the lessons' widgets as its still picture.

A widget's output holds both a reference to live controls in the kernel and a still picture.
JupyterLab prefers the reference even when that kernel is gone, and then shows only an error.
So the reference is left out of the saved file. The open page keeps it, and its widgets keep working.
stills.json, which is installed into Jupyter's configuration, switches this on.
"""

from typing import Any

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# How the HTML of every `gradclinic.course.widgets.player.Panel` begins.
STILL = '<div class="gradclinic-still"'


def keep_only_stills(model: dict[str, Any], **_: Any) -> None:
    """Change a notebook that is about to be saved. Other files and other widgets stay as they are."""
    if model.get("type") != "notebook":
        return
    for cell in model.get("content", {}).get("cells", []):
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            html = "".join(data.get("text/html", ""))  # a string, or a list of lines
            if html.startswith(STILL):
                data.pop(WIDGET_VIEW, None)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(keep_only_stills)
