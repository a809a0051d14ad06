"""What a notebook's parameter cell and widgets choose in a browser, and what carries on to the next lesson."""

from types import SimpleNamespace

import ipywidgets
import pytest

from shrinklab.config import sources
from shrinklab.errors import LabError
from shrinklab.notebook import parameters, widgets

ENDPOINT = "http://127.0.0.1:1"


class Kernel:
    """A freshly started kernel of one lesson. tests/test_browser.py has real ones."""

    def __init__(self, lesson, monkeypatch):
        self.lesson, self.shell = lesson, SimpleNamespace(user_ns={"In": []})
        monkeypatch.setattr(parameters, "get_ipython", lambda: self.shell)
        monkeypatch.setattr(parameters, "_notebook", type(parameters._notebook)())
        monkeypatch.setattr(parameters, "display", lambda box: setattr(self, "box", box))

    def cell(self, **values):
        self.shell.parent_header = {"content": {"allow_stdin": True}}
        self.shell.user_ns["In"].append("# Parameters:\n" + "".join(f"{k} = {v!r}\n" for k, v in values.items()))
        self.shell.user_ns.update(values)

    def run(self, **values):
        self.cell(**values)
        return parameters.read(self.lesson)

    def pick(self, name, value):
        control = widgets.choose(name).children[0]
        self.shell.parent_header = {"content": {}}  # a widget's message is no request to run a cell
        control.value = value
        self.shell.parent_header = {"content": {"allow_stdin": True}}
        return control

    def listed(self):
        lines = [line.children[0] if isinstance(line, ipywidgets.HBox) else line for line in self.box.children]
        return "\n".join(line.value for line in lines)

    def forget(self, name):
        rows = [line.children for line in self.box.children if isinstance(line, ipywidgets.HBox)]
        next(button for text, button in rows if f">{name} =" in text.value).click()


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("SHRINKLAB_WORKSPACE", str(tmp_path / "w"))
    return lambda lesson: Kernel(lesson, monkeypatch)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("again", [{"endpoint": None, "users": None}, {}])
def test_none_or_a_deleted_line_puts_the_default_back(start, restart, again):
    kernel = start("08")
    assert kernel.run(endpoint=ENDPOINT, users=[2, 3]).load.users == "2,3"
    settings = (start("08") if restart else kernel).run(**again)
    assert (settings.endpoint.endpoint, settings.load.users) == ("", "1,8")
    assert start("09").run().load.users == "1,8"


def test_a_choice_carries_on_to_a_lesson_that_lists_it_and_can_forget_it(start):
    start("00").run(model_id="owner/mine")
    kernel = start("01")
    assert kernel.run(model_id=None).model.model_id == "owner/mine"
    assert "model_id = owner/mine</code> from the parameter cell in lesson 00" in kernel.listed()
    kernel.forget("model_id")
    assert "owner/mine" not in kernel.listed() + parameters.current().model.model_id
    assert "model_id" not in start("03").run().given()


def test_a_widgets_choice_holds_until_the_cell_is_changed(start):
    kernel = start("03")
    kernel.run(quantization_type="int4")
    kernel.pick("quantization_type", "fp8")
    assert kernel.run(quantization_type="int4").recipe.quantization_type == "fp8"
    kernel = start("03")
    assert kernel.run(quantization_type="int4").recipe.quantization_type == "fp8"
    assert "from a widget, chosen after the parameter cell&#x27;s int4" in kernel.listed()
    control = widgets.choose("quantization_type").children[0]
    kernel.cell(quantization_type="int8")  # and not the cell below it, which reads it
    assert parameters.current().recipe.quantization_type == control.value == "int8"


def test_a_lessons_own_cell_beats_a_later_lessons_choice(start):
    start("03").run(quantization_type="fp8")
    start("09").run(quantization_type="int4")
    assert start("03").run(quantization_type="fp8").recipe.quantization_type == "fp8"
    assert start("04").run().recipe.quantization_type == "fp8"


def test_a_job_planned_before_a_choice_does_not_run(start):
    kernel = start("03")
    planned = kernel.run()
    parameters.require_current(planned)
    kernel.pick("method", "rtn")
    with pytest.raises(LabError, match="method is now rtn. Run the cell that plans"):
        parameters.require_current(planned)


def test_a_refused_choice_does_not_stay_in_its_widget(start):
    kernel = start("04")
    kernel.run(eval_limit=7)
    assert kernel.pick("eval_limit", "many").value == "7" and parameters.current().evaluation.eval_limit == 7


def test_overwrite_and_endpoint_hold_in_one_notebook_only(start):
    kernel = start("03")
    kernel.run(overwrite=True, output_path="mine")
    kernel.pick("endpoint", ENDPOINT)
    settings = kernel.run(overwrite=True, output_path="mine")
    assert settings.overwrite and settings.endpoint.endpoint == ENDPOINT
    assert sources.read_file(settings.workspace / "settings.yaml") == {"output_path": "mine"}
    assert start("05").run().given().keys() == {"output_path", "workspace"}


def test_the_settings_file_may_be_edited_or_deleted(start):
    file = start("03").run(method="rtn", seed=3).workspace / "settings.yaml"
    file.write_text(f"method: awq\nendpoint: {ENDPOINT}\n")
    assert start("04").run().given().keys() == {"method", "workspace"} and parameters.current().recipe.method == "awq"
    file.write_text("method: best\n")
    with pytest.raises(LabError, match='settings.yaml: method best. To drop one of those, set it to "auto"'):
        start("04").run()
    assert start("04").run(method="auto").recipe.method == "matched"
    file.unlink()
    assert start("05").run().given().keys() == {"workspace"}


def test_a_later_cells_variable_is_no_parameter(start):
    kernel = start("03")
    kernel.run(method=None)
    kernel.shell.user_ns["method"] = "rtn"
    assert parameters.read("03").recipe.method == "matched"
