"""What a pod is given: the modules and data that its step uses, and its packages at the lock's versions."""

import ast
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shrinklab.config.cluster import ClusterConfig
from shrinklab.runtime import kit
from shrinklab.storage.atomic import write_text

PODS = "shrinklab.openshift.pods"
STOCK_IMAGE = "registry.access.redhat.com/ubi9/python-311:latest"
_COMMON = ("pydantic", "boto3", "huggingface-hub", "kubernetes")
_CALIBRATION, _HELDOUT, _QUIZ = "calibration.jsonl", "heldout.jsonl", "quiz.jsonl"
# The two largest steps take the modules that they share with `download` from the volume, where it leaves them.
TAKE_SHARED = """import os, shutil
shutil.copytree(os.environ["LAB_VOLUME"] + "/code", os.path.dirname(__file__), dirs_exist_ok=True)
"""


@dataclass(frozen=True)
class Needs:
    packages: tuple[str, ...]
    data: tuple[str, ...] = ()
    after_download: bool = False


# Each key is a module of PODS.
NEEDS = {
    "check": Needs((*_COMMON, "lm-eval", "psutil")),
    "download": Needs((*_COMMON, "transformers")),
    "quantize": Needs((*_COMMON, "llmcompressor"), (_CALIBRATION,), after_download=True),
    "evaluate": Needs(
        (*_COMMON, "lm-eval", "compressed-tensors", "accelerate"), (_HELDOUT, _QUIZ), after_download=True
    ),
    "upload": Needs(("pydantic", "boto3")),
    "probe": Needs(()),
    "trial": Needs((*_COMMON, "llmcompressor"), (_CALIBRATION, _HELDOUT)),
}


def variables(config: ClusterConfig) -> dict[str, str]:
    """Return a pod's variables. Its user has no home, and no entry in /etc/passwd, which torch needs without USER."""
    index = {"PIP_INDEX_URL": config.pip_index_url} if config.pip_index_url else {}
    return {"HOME": "/tmp", "USER": "shrinklab", "PYTHONUNBUFFERED": "1", **index}


def pins(step: str) -> list[str]:
    """List the step's packages and all that they need, by the lock's own `# via` notes."""
    lines = re.findall(r"^(([\w.-]+)==[^#\n]+?)\s*(?:# via (.*))?$", kit.LOCK.read_text(encoding="utf-8"), re.MULTILINE)
    wanted = set(NEEDS[step].packages)
    while more := {name for _, name, via in lines if name not in wanted and wanted & set(via.split(", "))}:
        wanted |= more
    return [pin for pin, name, _ in lines if name in wanted]


def _modules(step: str) -> dict[Path, str]:
    """Return the source of each module that the step can import, without comments or docstrings."""
    todo, done, found = {f"{PODS}.{step}"}, set(), {}
    while todo:
        done.add(name := todo.pop())
        base = kit.PACKAGE.parent.joinpath(*name.split("."))
        path = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
        if path.exists():  # otherwise it is a name inside a module
            tree = _Stripper().visit(ast.parse(path.read_bytes()))
            todo |= (_imports(tree) | {name.rpartition(".")[0] or name}) - done
            found[path.relative_to(kit.PACKAGE.parent)] = ast.unparse(tree)
    return found


def copy(step: str, target: Path) -> Path:
    """Write the step's part of the package below `target`. It travels on a command line, so it must stay small."""
    modules = _modules(step)
    if NEEDS[step].after_download:
        shared = _modules("download")
        modules = {path: source for path, source in modules.items() if path not in shared}
        modules[Path("shrinklab/__init__.py")] = TAKE_SHARED
    for path, source in modules.items():
        write_text(target / path, source)
    for name in NEEDS[step].data:
        (target / "shrinklab/bundled").mkdir(exist_ok=True)
        shutil.copyfile(kit.BUNDLED / name, target / "shrinklab/bundled" / name)
    return target


def _imports(tree: ast.AST) -> set[str]:
    own = [
        node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and str(node.module).startswith("shrinklab")
    ]
    return {name for node in own for alias in node.names for name in (str(node.module), f"{node.module}.{alias.name}")}


class _Stripper(ast.NodeTransformer):
    """Removes what only people and type checkers read: docstrings, settings' descriptions and functions' types."""

    def visit(self, node: ast.AST) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            return node.orelse
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:  # pydantic reads a computed field's
            node.returns = None
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "setting":
            node.args[0] = ast.Constant("")
        if isinstance(node, ast.arg):
            node.annotation = None
        return node
