"""Run the main job's stages on a GPU, beside stock llmcompressor, with a random model of Granite 3.2 2B's shape."""

import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator

import shrinklab
from benchmarks import common, granite, quantizing
from shrinklab.models import loading
from shrinklab.records import JsonObject
from shrinklab.runtime import device

PEERS = {"int4": "gptq", "int8": "smooth", "fp8": "rtn"}


def run(options: Namespace) -> Iterator[JsonObject]:
    out = options.out.resolve()
    base, given = out / "granite", {"profile": "workshop", "workspace": out / "gpu", "data_dir": options.data}
    shutil.rmtree(out / "gpu", ignore_errors=True)
    tokenizer = loading.load_tokenizer(shrinklab.download(**given, model_id=options.model).path)
    granite.write(base, tokenizer)
    text = quantizing.corpora("wiki", options.data)[0]
    settings = shrinklab.Settings.of(**given, model_id=base, eval_limit=options.questions)
    settings, rows = quantizing.with_calibration(settings, tokenizer, text, options.rows, options.length)
    for scheme in options.types:
        own = settings.replace(quantization_type=scheme).given()
        jobs = {stage: {"runner": "stage", "stage": stage, "settings": own} for stage in options.stages}
        peer = {"runner": "stock", "recipe": PEERS[scheme], "type": scheme, "dtype": "auto", "group_size": 128}
        jobs[f"stock {PEERS[scheme]}"] = peer | {"base": str(base), "rows": rows, "out": str(out / "gpu" / scheme)}
        for name, job in jobs.items():
            file = out / "gpu" / f"{scheme}-{name.replace(' ', '-')}.json"
            row = {"type": scheme, "step": name, **common.contend(job | {"gpu_bytes": options.gb * 1e9}, file)}
            print(json.dumps(row), file=sys.stderr, flush=True)
            yield row


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(f"{__doc__} --model gives the tokenizer.")
    parser.add_argument("--types", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--stages", nargs="+", default=["quantize", "evaluate", "upload"])
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--questions", type=int, default=16, help="of GSM8K")
    parser.add_argument("--gb", type=float, default=23, help="the GPU memory that a process may take")
    options = parser.parse_args(argv)
    if not device.has_gpu():
        parser.error("this benchmark needs a GPU")
    title = f"{device.name()}, {options.rows} x {options.length} tokens"
    common.publish(title, list(run(options)), options.out / "gpu.json")


if __name__ == "__main__":
    main()
