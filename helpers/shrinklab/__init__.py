"""Make a language model smaller, prove it good, store it and serve it.

    import shrinklab

    shrinklab.quantize(quantization_type="int4")
    shrinklab.evaluate(quantization_type="int4").require_pass()
    print(shrinklab.upload(quantization_type="int4").url)

Each function takes settings as keywords, or a `Settings` object, or both, and returns a typed record. docs/python.md
describes them. A function's module is imported on first use, since most of them need libraries that are slow to load.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# An idle OpenMP thread spins 300,000 times before it sleeps, on a core that its partner may be waiting for when another
# process is busy. The runtime reads this once, as torch loads it, so it is set before anything else is imported.
# llama.cpp's server inherits it, and waits in the same way.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "200")

_MODULES = {
    "LabError": "errors",
    "VerdictFailed": "errors",
    "Settings": "config.settings",
    "check": "api.check",
    "download": "api.download",
    "quantize": "api.quantize",
    "prepare_quantization": "api.quantize",
    "evaluate": "api.evaluate",
    "upload": "api.upload",
    "export": "api.export",
    "serve": "api.serve",
    "deploy": "api.deploy",
    "undeploy": "api.deploy",
    "load_test": "api.load_test",
    "tune": "api.tune",
}

if TYPE_CHECKING:
    from shrinklab.api.check import check as check
    from shrinklab.api.deploy import deploy as deploy
    from shrinklab.api.deploy import undeploy as undeploy
    from shrinklab.api.download import download as download
    from shrinklab.api.evaluate import evaluate as evaluate
    from shrinklab.api.export import export as export
    from shrinklab.api.load_test import load_test as load_test
    from shrinklab.api.quantize import prepare_quantization as prepare_quantization
    from shrinklab.api.quantize import quantize as quantize
    from shrinklab.api.serve import serve as serve
    from shrinklab.api.tune import tune as tune
    from shrinklab.api.upload import upload as upload
    from shrinklab.config.settings import Settings as Settings
    from shrinklab.errors import LabError as LabError
    from shrinklab.errors import VerdictFailed as VerdictFailed
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'shrinklab' has no attribute '{name}'")
        return getattr(import_module(f"shrinklab.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
