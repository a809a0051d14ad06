"""The notebooks as text: their form, their exercises, and the code that they write out."""

import ast
import re
import runpy
import statistics
import subprocess
from types import SimpleNamespace

import kit
import nbformat
import pytest
import torch
from pipeline_yaml import parse

from shrinklab import cli
from shrinklab.config.settings import GROUP_OF, Settings
from shrinklab.models.families import FAMILIES
from shrinklab.notebook import exercises, runner
from shrinklab.openshift.pipeline import definition, steps
from shrinklab.quantization import recipes
from shrinklab.quantization.matched import solver
from shrinklab.quantization.plan import make_plan
from shrinklab.runtime.kit import MATERIALS
from tools import generate

LESSONS = {path.name[:2]: nbformat.read(path, 4) for path in runner.notebooks(["all"])}
PAGES = [*kit.ROOT.glob("*.md"), *kit.ROOT.glob("docs/*.md"), *MATERIALS.glob("*/README.md")]


def cell(number, tag):
    return next(each.source for each in LESSONS[number].cells if tag in each.metadata.get("tags", ()))


def functions(source, **names):
    """Run a cell's imports and definitions only."""
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ImportFrom)]
    exec(compile(tree, "cell", "exec"), names)
    return names


@pytest.mark.parametrize("number", LESSONS)
def test_each_lesson_has_the_same_form(number):
    first, second, *_, last = LESSONS[number].cells
    code = [each for each in LESSONS[number].cells if each.cell_type == "code"]
    assert (
        re.match(rf"# {number} .*\?\n", first.source)
        and "**Objectives**" in first.source
        and "**Minutes:**" in first.source
    )
    assert (
        second.metadata.tags == ["parameters"]
        and set(re.findall(r"^(\w+) = None", second.source, re.M)) <= GROUP_OF.keys()
    )
    assert all(part in last.source for part in ("## Takeaways", "## Questions", "**Free the GPU:**"))
    assert statistics.median(len(each.source.splitlines()) for each in code) <= 8
    assert not [each for each in code if re.search(r"^[!%]|import \*|sys\.path", each.source, re.M)]
    assert all(each.outputs for each in code[1:]), "run `make outputs`"
    assert number == "00" or any("image/png" in output.get("data", {}) for each in code for output in each.outputs)


@pytest.mark.parametrize("number", list(LESSONS)[1:])
def test_the_stub_fails_the_solution_passes_and_no_later_cell_needs_it(number):
    source = cell(number, "exercise")
    (name,) = re.findall(rf'exercises.check\("{number}", (\w+)\)', source)
    stub = functions(source[source.index(f"def {name}") :])[name]
    assert not exercises.check(number, stub) and not exercises.check(number, lambda *_: "wrong")
    assert exercises.check(number, runpy.run_path(str(MATERIALS / number / "solution.py"))[name])
    later = [each.source for each in LESSONS[number].cells if each.cell_type == "code"]
    assert not any(re.search(rf"\b{name}\b", text) for text in later[later.index(source) + 1 :])


@pytest.mark.parametrize("method", ["matched", "gptq", "awq", "rtn"])
@pytest.mark.parametrize("given", [{"quantization_type": "int4", "effort": "high"}, {"smoothing_strength": 0.3}, {}])
def test_the_recipe_in_03_is_the_stages(method, given):
    source, family = SimpleNamespace(dtype="BF16", model_type="llama", group_sizes=[64]), FAMILIES["llama"]
    plan = make_plan(Settings.of(method=method, **given).recipe, source)
    names = {"plan": plan, "target": {"config_groups": {"group_0": recipes.build_scheme(plan)}, "ignore": ["lm_head"]}}
    names["target"]["kv_cache_scheme"] = None
    names["job"] = SimpleNamespace(family=family)
    exec(cell("03", "recipe"), names)
    theirs = recipes.build_recipe(plan, ["lm_head"], family)
    assert [(type(each), each.model_dump()) for each in names["modifiers"]] == [
        (type(each), each.model_dump()) for each in theirs
    ]


def test_the_gptq_in_02_is_the_solvers():
    torch.manual_seed(0)
    W, X = torch.randn(8, 64).double(), torch.randn(200, 64).double()
    scales, R = W.abs().amax(1) / 7, torch.linalg.cholesky(solver.damped(X.T @ X, 0.01).flip(0, 1)).flip(0, 1)
    codes = solver.gptq(W.T.contiguous(), R, scales.expand(64, 8), solver.Grid(4)).T
    torch.testing.assert_close(
        functions(cell("02", "gptq"), torch=torch)["gptq"](W, X.T @ X, scales), codes * scales[:, None]
    )


@pytest.mark.slow
def test_the_wiring_in_11_is_the_commands(tmp_path):
    settings = Settings.of()
    wirings = (functions(cell("11", "wiring"), steps=steps)["wiring"], definition.wiring)
    lesson, command = (
        parse(definition.write(definition.build(settings, wire), tmp_path / "p.yaml", settings.cluster))
        for wire in wirings
    )
    assert (lesson.tasks, lesson.pods) == (command.tasks, command.pods)


def test_generated_files_are_up_to_date():
    assert [path.name for path, text in generate.files().items() if path.read_text() != text] == [], (
        "run `make generate`"
    )
    assert all(f"| `{name}` |" in generate.settings_page() for name in GROUP_OF)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(kit.ROOT)))
def test_links_and_commands_in_the_docs_work(page):
    text, targets = page.read_text(), re.findall(r"^([a-z]+):", (kit.ROOT / "Makefile").read_text(), re.M)
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower().replace(".", ""), re.M)
            assert anchor in [heading.replace(" ", "-") for heading in headings], link
    assert set(re.findall(r"(?:^|`)make ([a-z]+)", text, re.M)) <= set(targets)
    for line in re.findall(
        r"^(?:\.venv/bin/)?shrinklab ([a-z][^#\n]*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.S)), re.M
    ):
        Settings.of(**dict(cli.parser().parse_args(line.split()).p))


def test_no_committed_file_holds_a_path_of_a_machine():
    found = subprocess.run(
        ["git", "grep", "-lE", r"/(root|home|Users)/\w|/tmp/(tmp|pytest)", "--", "notebooks", "docs"],
        cwd=kit.ROOT,
        capture_output=True,
    )
    assert found.stdout == b""
