"""A Katib trial. It prints `name=value` lines, with no exponents, which older collectors misread."""

import sys
from pathlib import Path

from shrinklab.core.settings import Settings
from shrinklab.core.workspace import read_json
from shrinklab.pods import gpu
from shrinklab.tuning.trial import Bench

if __name__ == "__main__":
    settings = Settings.of(**read_json(Path("settings.json")))
    gpu.require(settings)
    metrics = Bench(settings).measure(dict(word.removeprefix("--").split("=", 1) for word in sys.argv[1:]))
    for name in ("kl", "mb", "seconds"):
        print(f"{name}={metrics[name]:.9f}")
