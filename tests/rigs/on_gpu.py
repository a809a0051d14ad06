"""Run one of the simulated GPU's scripts in a process of its own."""

import json
import os

import kit


def run(script, *words):
    """Return the JSON that a script of this folder prints last."""
    paths = os.pathsep.join(filter(None, [str(kit.ROOT / "tests"), str(kit.ROOT), os.environ.get("PYTHONPATH")]))
    code = f"import runpy; runpy.run_module('rigs.{script}', run_name='__main__')"
    return json.loads(kit.python(code, *words, env={"PYTHONPATH": paths}).stdout.splitlines()[-1])
