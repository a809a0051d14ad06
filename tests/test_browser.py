"""JupyterLab, in headless Chromium."""

import json
import os
import secrets
import shutil
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from shrinklab.runtime import programs
from shrinklab.runtime.kit import NOTEBOOKS

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="no chromium on PATH"),
]
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=240_000)


@pytest.fixture
def open_notebook(settings, tmp_path):
    folder = shutil.copytree(NOTEBOOKS, tmp_path / "notebooks")
    for path in folder.glob("*.ipynb"):  # without the saved outputs, whatever appears is new
        content = json.loads(path.read_text())
        content["cells"] = [
            cell | ({"outputs": [], "execution_count": None} if "outputs" in cell else {}) for cell in content["cells"]
        ]
        path.write_text(json.dumps(content))
    preferences = tmp_path / "config" / "lab" / "user-settings" / "@jupyterlab"
    for name, values in {
        "notebook-extension/tracker": {"windowingMode": "none"},
        "apputils-extension/notification": {"fetchNews": "false"},
    }.items():
        (preferences / name).parent.mkdir(parents=True)
        (preferences / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
    port, token, log = programs.free_port(), secrets.token_hex(12), tmp_path / "lab.log"
    env = {f"SHRINKLAB_{name.upper()}": str(value) for name, value in settings.given().items()}
    env |= {"JUPYTER_TOKEN": token, "JUPYTER_CONFIG_DIR": str(tmp_path / "config"), "JUPYTER_PREFER_ENV_PATH": "1"}
    options = f"--no-browser --allow-root --ip 127.0.0.1 --port {port} --expose-app-in-browser"
    offline = "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    with (
        programs.running([sys.executable, "-m", "jupyterlab", folder, *options.split(), offline], log, env) as process,
        sync_playwright() as playwright,
    ):
        programs.wait_until(lambda: programs.answers(f"http://127.0.0.1:{port}/api"), process, log)
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)

        def opened(name):
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.goto(f"http://127.0.0.1:{port}/lab/workspaces/w{name[:2]}/tree/{name}.ipynb?token={token}")
            expect(page.get_by_text("shrinklab | Idle")).to_be_visible()
            return page

        yield opened


def run(page, command):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", f"notebook:{command}")


def test_a_slider_changes_the_figure(open_notebook, tmp_path):
    page = open_notebook("02_how_quantization_works")
    run(page, "run-all-cells")
    expect(page.locator(".jp-OutputArea").get_by_text("Not yet.")).to_be_attached()
    picture = page.locator("img.widget-image").first
    picture.scroll_into_view_if_needed()
    before, source = picture.screenshot(), picture.get_attribute("src")
    page.locator(".noUi-handle").first.press("ArrowLeft")
    expect(picture).not_to_have_attribute("src", source)
    assert picture.screenshot() != before
    page.screenshot(path=tmp_path / "lesson-02.png")


def test_a_widgets_setting_reaches_this_stage_and_the_next_notebook(open_notebook, settings, tmp_path):
    page = open_notebook("03_quantize")
    for _ in range(3):
        run(page, "run-cell-and-select-next")
    page.get_by_label("quantization_type").select_option("fp8")
    expect(page.get_by_text("quantization_type is now fp8.")).to_be_visible()
    page.screenshot(path=tmp_path / "lesson-03.png")
    run(page, "run-all-below")
    name = settings.replace(quantization_type="fp8").output_path
    expect(page.locator(".jp-OutputArea").get_by_text(f"Quantized: {name}")).to_be_attached()
    page = open_notebook("04_evaluate")
    run(page, "run-all-cells")
    expect(page.locator(".jp-OutputArea").get_by_text(f"Verdict on {name}")).to_be_attached()
    assert (settings.workspace / "records" / name / "evaluate.json").exists()
    carried = page.get_by_text("quantization_type = fp8 from a widget in lesson 03")
    carried.scroll_into_view_if_needed()
    page.screenshot(path=tmp_path / "lesson-04.png")
    page.get_by_role("button", name="Forget").click()
    expect(carried).not_to_be_attached()
    assert "fp8" not in (settings.workspace / "settings.yaml").read_text()
