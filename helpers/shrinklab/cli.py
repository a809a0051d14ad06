"""The `shrinklab` command. It imports next to nothing until it knows what was asked."""

import argparse
import errno
import signal
import sys
from pathlib import Path

from shrinklab.errors import LabError

STAGES = {
    "check": "check that the main job can run here",
    "download": "fetch the model and describe it",
    "quantize": "quantize the model, fetching it if need be",
    "evaluate": "compare the quantized model with its base, and give a verdict",
    "upload": "store an evaluated model in S3",
    "serve": "serve the quantized model on loopback, with the OpenAI API",
    "load-test": "measure a model's server under load",
    "tune": "search for the best recipe",
}
OTHERS = {
    "run": "run notebooks with papermill",
    "compile": "write the pipeline's YAML",
    "submit": "run the pipeline, and follow it",
    "export": "write the quantized model as a GGUF file",
    "plan": "size a class, and write its manifests",
    "prefetch": "fetch a class's model and data once, with a finished result of each stage",
    "catch-up": "take what a notebook needs from the prefetched results",
    "status": "show where each attendee is",
    "reset": "list what the kit made, and with --yes remove it",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="shrinklab",
        description="Make a language model smaller, prove it good, store it and serve it.",
        epilog="Settings come from -f, then SHRINKLAB_<NAME>, then -p; the later one wins. See docs/settings.md.",
    )
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        name: subparsers.add_parser(name, help=text, description=text) for name, text in (STAGES | OTHERS).items()
    }
    for name, command in commands.items():
        command.add_argument("-p", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="a setting")
        command.add_argument("-f", type=Path, metavar="FILE", help="a YAML file of settings")
        if name != "run":
            command.add_argument("--json", action="store_true", help="print the record, and nothing else")
    commands["run"].add_argument("numbers", nargs="*", metavar="NN", help="notebooks, or `all` (default: the main job)")
    commands["compile"].add_argument("file", type=Path, metavar="FILE.yaml")
    commands["submit"].add_argument("--local", action="store_true", help="run the compiled YAML on this machine")
    commands["serve"].add_argument("--base", action="store_true", help="serve the base model instead")
    for name, what in (("serve", "the InferenceService"), ("load-test", "Locust's master and workers")):
        where = commands[name].add_mutually_exclusive_group()
        where.add_argument("--cluster", action="store_true", help=f"create {what} on the cluster")
        where.add_argument("--remove", action="store_true", help="delete what --cluster created")
    commands["export"].add_argument("file", type=Path, metavar="FILE.gguf")
    commands["plan"].add_argument("--attendees", type=int, metavar="N", help="plan for N attendees with no roster")
    commands["catch-up"].add_argument("number", metavar="NN", help="the notebook to start from")
    commands["reset"].add_argument("--files-only", action="store_true", help="only your workspace and notebooks")
    commands["reset"].add_argument("--yes", action="store_true", help="remove it")
    for name in ("plan", "status", "reset"):
        commands[name].add_argument("--roster", type=Path, metavar="FILE.csv", help="the class (default: your own lab)")
        commands[name].add_argument("--only", action="append", default=[], metavar="NAME", help="one of its attendees")
    return top


def main(argv: list[str] | None = None) -> None:
    arguments = parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers are stopped and staging is cleared
    try:
        from shrinklab import commands

        commands.run(arguments)
    except LabError as error:
        sys.exit(f"shrinklab: {error}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise
        sys.exit(
            f"shrinklab: Cannot write {error.filename or 'a file'}: {error.strerror}. Free space, or write elsewhere."
        )
    except KeyboardInterrupt:
        sys.exit(130)
