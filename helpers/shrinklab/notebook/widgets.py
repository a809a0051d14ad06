"""Widgets. A headless run gets a still table or figure in place of each."""

from collections.abc import Callable, Iterable
from html import escape
from typing import Any

import ipywidgets

from shrinklab.config.settings import Settings, choices, field_of
from shrinklab.errors import LabError
from shrinklab.notebook import parameters
from shrinklab.report import tables
from shrinklab.report.style import Chart


def _label() -> dict[str, Any]:
    return {"style": {"description_width": "13em"}, "layout": ipywidgets.Layout(width="40em")}


def choose(*names: str) -> Any:
    """Show controls for these settings. A change applies from the next `parameters.current()`."""
    if not parameters.interactive():
        values = parameters.current().values()
        return tables.facts("Settings", {name: _shown(values[name]) for name in names})
    controls, message, shown = {name: _control(name) for name in names}, ipywidgets.HTML(), {}

    def refresh(settings: Settings) -> None:
        for name, control in controls.items():
            value = _shown(settings.values()[name])
            if isinstance(control, ipywidgets.Text):
                control.placeholder = value
            unset = "" if isinstance(control, ipywidgets.Text) else "auto"
            shown[name] = value if name in settings.given_names else unset
            control.value = shown[name]

    def changed(change: Any) -> None:
        if change.new == shown[name := change.owner.description]:
            return
        try:
            parameters.choose(name, change.new)
            message.value = escape(f"{name} is now {change.new or 'auto'}. It applies to the cells that you run next.")
        except LabError as error:
            message.value = f"<b>Not changed.</b> {escape(str(error))}"
            change.owner.value = shown[name]

    parameters.watch(refresh)
    for control in controls.values():
        control.observe(changed, "value")
    return ipywidgets.VBox([*controls.values(), message])


def _control(name: str) -> Any:
    common = {"description": name, "tooltip": field_of(name).description, **_label()}
    if choices(name):
        return ipywidgets.Dropdown(options=["auto", *choices(name)], **common)
    return ipywidgets.Text(continuous_update=False, **common)


def _shown(value: Any) -> str:
    return "auto" if value in (None, "") else str(value)


def explore(draw: Callable[..., Chart], **sliders: tuple[Iterable[Any], Any]) -> Any:
    """Show a figure that is drawn again when a slider moves. Each slider is given as (values, starting value)."""
    first = draw(**{name: start for name, (_, start) in sliders.items()})
    if not parameters.interactive():
        return first
    picture = ipywidgets.Image(value=first.as_png(), format="png")
    controls = {
        name: ipywidgets.SelectionSlider(options=list(values), value=start, description=name, **_label())
        for name, (values, start) in sliders.items()
    }

    def redraw(_: Any) -> None:
        picture.value = draw(**{name: control.value for name, control in controls.items()}).as_png()

    for control in controls.values():
        control.observe(redraw, "value")
    return ipywidgets.VBox([*controls.values(), picture])


def chat(reply: Callable[[list[dict[str, str]]], Iterable[str]], opening: str) -> Any:
    """Show a chat box. `reply` takes the messages so far, and gives the answer in pieces."""
    messages = [{"role": "user", "content": opening}]
    if not parameters.interactive():
        return tables.Table("Chat", [*messages, {"role": "assistant", "content": "".join(reply(messages))}])
    box = ipywidgets.Text(placeholder="Type a message, then press Enter", continuous_update=False, **_label())
    transcript = ipywidgets.HTML()

    def answer() -> None:
        asked = list(messages)
        messages.append({"role": "assistant", "content": ""})
        try:
            for piece in reply(asked):
                messages[-1]["content"] += piece
                transcript.value = tables.Table("Chat", list(messages)).as_html()
        except LabError as error:
            del messages[-2:]
            transcript.value += f"<b>{escape(str(error))}</b>"

    def sent(change: Any) -> None:
        if change.new.strip():
            messages.append({"role": "user", "content": change.new})
            box.value = ""
            answer()

    box.observe(sent, "value")
    answer()
    return ipywidgets.VBox([transcript, box])
