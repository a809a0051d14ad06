"""A Katib trial. It prints `name=value` lines, with no exponents, which older collectors misread."""

import json
import os
import sys

from shrinklab.api.trials import trial_runner
from shrinklab.config.settings import Settings
from shrinklab.openshift.pods import gpu
from shrinklab.storage.workspace import Workspace

if __name__ == "__main__":
    settings = Settings.of(**json.loads(os.environ["LAB_SETTINGS"]))
    gpu.require(settings.placement)
    words = (word.removeprefix("--").partition("=") for word in sys.argv[1:])
    measured = trial_runner(settings, Workspace(settings.workspace)).measure({name: value for name, _, value in words})
    for name, number in measured.metrics.items():
        print(f"{name}={number:.9f}")
