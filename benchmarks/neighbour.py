"""Time `shrinklab quantize` alone, and beside one process that keeps a core busy."""

import shutil
import sys
from argparse import Namespace

from benchmarks import common
from shrinklab.records import JsonObject
from shrinklab.runtime import programs
from shrinklab.storage.atomic import read_json


def measure(options: Namespace) -> JsonObject:
    workspace, log = options.out.resolve() / "neighbour", options.out / "neighbour.log"
    shutil.rmtree(workspace, ignore_errors=True)
    options.out.mkdir(parents=True, exist_ok=True)
    given = {"profile": "quick", "model_id": options.model, "workspace": workspace, **dict(options.p)}
    flags = [word for name, value in given.items() for word in ("-p", name, value)]

    def quantize(name: str) -> tuple[float, float]:
        """Return the seconds of the whole command, and of its quantizing step."""
        whole, _ = common.timed([sys.executable, "-m", "shrinklab", "quantize", *flags, "-p", "output_path", name], log)
        return whole, read_json(workspace / "records" / name / "quantize.json")["seconds"]

    common.timed([sys.executable, "-m", "shrinklab", "download", *flags], log)
    alone = quantize("alone")
    with programs.running([sys.executable, "-c", "while True: pass"], options.out / "busy.log"):
        beside = quantize("beside")
    return {
        part: {"alone_seconds": first, "beside_seconds": second, "ratio": second / first}
        for part, first, second in zip(("command", "quantizing step"), alone, beside, strict=True)
    }


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("-p", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="a setting")
    options = parser.parse_args(argv)
    rows = [{"timed": part, **times} for part, times in measure(options).items()]
    common.publish(f"{options.model}, beside one busy process", rows, options.out / "neighbour.json")


if __name__ == "__main__":
    main()
