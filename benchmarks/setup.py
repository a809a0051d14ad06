"""Time `make setup` in a fresh clone with empty caches, and the first import of the largest libraries."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks import common
from shrinklab.runtime import kit, locks

TARGET_SECONDS = 90
LIBRARIES = "import llmcompressor.modifiers.gptq, lm_eval.models.huggingface"


def main() -> None:
    out = common.parser(__doc__).parse_args().out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        clone = Path(scratch) / "kit"
        subprocess.run(["git", "clone", "--quiet", kit.ROOT, clone], check=True)
        empty = {name: f"{scratch}/{name}" for name in ("UV_CACHE_DIR", "PIP_CACHE_DIR", "JUPYTER_DATA_DIR")}
        setup, imports = ["make", "-C", clone, "setup"], [clone / ".venv/bin/python", "-c", LIBRARIES]
        steps = {"setup": setup, "setup again": setup, "first import": imports}
        rows = [
            {
                "step": name,
                "seconds": common.timed(command, out / f"{name.replace(' ', '-')}.log", empty)[0],
                "target": TARGET_SECONDS if name == "setup" else None,
            }
            for name, command in steps.items()
        ]
    common.publish(f"Set-up from {locks.for_this_machine().name}", rows, out / "setup.json")


if __name__ == "__main__":
    main()
