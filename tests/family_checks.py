"""What the tests of model families share with the long ones in acceptance/."""

import json

import kit

from shrinklab.models.families import FAMILIES

WITH_A_ROW = [name for name, row in FAMILIES.items() if not row.is_dense_llama]
WITHOUT_A_ROW = ["olmoe", "lfm2"]  # one with experts, and one with convolutions
STACKED_ON_DISK = ("granitemoe", "granitemoehybrid")


def stock_loadings(pairs):
    """Load each (base, checkpoint) with transformers alone, in one fresh process."""
    script = (kit.ROOT / "tests" / "rigs" / "stock_loading.py").read_text()
    return json.loads(kit.python(script, *(path for pair in pairs for path in pair)).stdout.splitlines()[-1])


def assert_loads_whole_and_close(family, checkpoint, loading, max_kl):
    """transformers cannot read Granite's quantized experts until it is given a conversion for them."""
    assert bool(loading["problems"]) == (family in STACKED_ON_DISK), loading["problems"]
    loading = loading["taught"] or loading
    assert loading["problems"] == [] and 0 < loading["kl"] < (max_kl / 20 if family in STACKED_ON_DISK else max_kl)
    assert ("transformers alone cannot read" in (checkpoint / "README.md").read_text()) == (family in STACKED_ON_DISK)
