"""Serving on this machine: speed beside transformers, the load test beside guidellm, and GGUF's perplexity."""

import math
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import common, scripted
from shrinklab.api.load_test import load_test
from shrinklab.api.quantize import quantize
from shrinklab.api.serve import serve
from shrinklab.config.settings import Settings
from shrinklab.data.reader import DataReader
from shrinklab.loadtest import metrics
from shrinklab.models import loading
from shrinklab.records import JsonObject
from shrinklab.records.loadtest import Request
from shrinklab.serving.server import Server
from shrinklab.storage.atomic import read_json, write_json
from shrinklab.storage.workspace import Workspace

OUTPUT_TOKENS = 128
ROUNDS = 3  # shared cores change speed from minute to minute, so each pair is measured in turn, several times


def with_transformers(folder: Path) -> float:
    """Measure tokens a second through transformers, in whichever of its own dtype and float32 is faster."""
    speeds = []
    for dtype in ("auto", "float32"):
        model, prompt = loading.load_model(folder, dtype), torch.arange(100, 116)[None]
        model.generate(prompt, max_new_tokens=2)
        started = time.perf_counter()
        model.generate(prompt, min_new_tokens=OUTPUT_TOKENS, max_new_tokens=OUTPUT_TOKENS, do_sample=False)
        speeds.append(OUTPUT_TOKENS / (time.perf_counter() - started))
    return max(speeds)


def perplexities(settings: Settings, folder: Path, server: Server) -> tuple[float, float]:
    """Measure the server's perplexity and the checkpoint's. The server is asked once for each position."""
    model, tokenizer = loading.load_model(folder), loading.load_tokenizer(folder)
    ours, theirs = [], []
    text = DataReader(settings.data, Workspace(settings.workspace)).heldout(settings.evaluation)
    for row in (row[:64] for row in text.tokenize(tokenizer, model.config)):
        expected = model(torch.tensor([row])).logits[0].log_softmax(-1)
        for position, token in enumerate(row[1:]):
            forced = {
                "prompt": row[: position + 1],
                "n_predict": 1,
                "n_probs": 1,
                "logit_bias": [[token, 100]],
                "temperature": 0,
            }
            ours.append(server.request("/completion", forced).json()["completion_probabilities"][0]["logprob"])
            theirs.append(expected[position, token].item())
    return math.exp(-sum(ours) / len(ours)), math.exp(-sum(theirs) / len(theirs))


def run_guidellm(program: str, server: Server, users: int, tokenizer: Path, folder: Path) -> JsonObject:
    rows = [{"prompt": f"{n}.{users} Why is the sea salty?", "output_tokens_count": OUTPUT_TOKENS} for n in range(500)]
    options = {
        "backend": f"kind=openai_http,target={server.url},request_format=/v1/completions",
        "profile": f"kind=concurrent,streams={users}",
        "constraint": "kind=max_duration,seconds=25",
        "data": f"kind=json_file,path={write_json(folder / 'prompts.json', rows)}",
        "tokenizer": f"kind=huggingface_auto,model={tokenizer}",
        "output": f"kind=json,path={folder / 'out.json'}",
    }
    subprocess.run(
        [program, "run", *(f"--{key}={value}" for key, value in options.items())], check=True, capture_output=True
    )
    return read_json(folder / "out.json")["benchmarks"][0]


def against_guidellm(settings: Settings, server: Server, program: str, tokenizer: Path) -> Iterator[JsonObject]:
    """Both load one server at the same time, so both meet the same speed. Ours is read over guidellm's stretch."""
    for users in (1, 4):
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run_guidellm, program, server, users, tokenizer, settings.workspace / "guidellm")
            record = load_test(settings.replace(endpoint=server.url, users=str(users), load_seconds=75))
        theirs, file = running.result(), record.raw / record.levels[-1].file
        raw = [Request.model_validate_json(line) for line in file.read_bytes().splitlines()]
        ended = file.stat().st_mtime  # written as the last request ends
        if theirs["end_time"] > ended:
            raise RuntimeError("guidellm started too late to share the server with our test.")
        start = theirs["start_time"] - ended + max(request.end_s for request in raw)
        ours = metrics.summarise(raw, metrics.Window(start, theirs["duration"]), settings.load)
        figures = theirs["metrics"]
        for name, value in {
            "latency_p50_ms": 1000 * figures["request_latency"]["successful"]["median"],
            "tpot_p50_ms": figures["inter_token_latency_ms"]["successful"]["median"],
            "output_tokens_per_s": figures["output_tokens_per_second"]["total"]["mean"],
        }.items():
            yield {
                "measure": f"{name}, {users} users each, over guidellm's",
                "ours": getattr(ours, name),
                "peer": value,
            }


def against_known_delays(settings: Settings) -> Iterator[JsonObject]:
    latency = scripted.FIRST_TOKEN_S + (OUTPUT_TOKENS - 1) * scripted.PER_TOKEN_S
    with scripted.serving() as url:
        level = load_test(settings.replace(endpoint=url, users="8")).levels[-1]
    known = {"ttft_p50_ms": 1000 * scripted.FIRST_TOKEN_S, "tpot_p50_ms": 1000 * scripted.PER_TOKEN_S}
    for name, value in (
        known | {"latency_p50_ms": 1000 * latency, "output_tokens_per_s": 8 * OUTPUT_TOKENS / latency}
    ).items():
        yield {"measure": f"{name}, over the scripted", "ours": getattr(level, name), "peer": value}


def speeds(settings: Settings, folder: Path) -> Iterator[JsonObject]:
    levels = load_test(settings).levels
    speed = {(level.role, level.users): level.output_tokens_per_s for level in levels}
    one = speed["quantized", 1]
    yield {"measure": "int4 tokens a second, over transformers", "ours": one, "peer": with_transformers(folder)}
    yield {"measure": "int4 tokens a second, over the base", "ours": one, "peer": speed["base", 1]}
    yield {"measure": "eight users, over one", "ours": speed["quantized", 8], "peer": one}


def middle_rounds(rows: list[JsonObject]) -> Iterator[JsonObject]:
    """Yield each measure's round with the median ratio, and the range of all rounds."""
    for measure in dict.fromkeys(row["measure"] for row in rows):
        own = sorted(
            (row | {"ratio": row["ours"] / row["peer"]} for row in rows if row["measure"] == measure),
            key=lambda row: row["ratio"],
        )
        yield own[len(own) // 2] | {"range": f"{own[0]['ratio']:.3f} to {own[-1]['ratio']:.3f}"}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--guidellm", help="the guidellm command, from an environment of its own")
    options = parser.parse_args()
    shape = {
        "output_tokens": OUTPUT_TOKENS,
        "max_prompt_tokens": 16,
        "rates": "none",
        "load_seconds": 10,
        "warmup_seconds": 2,
    }
    settings = Settings.of(
        profile="quick", workspace=options.out, model_id=options.model, quantization_type="int4", port=0, **shape
    )
    folder = quantize(settings).path
    rows = [row for _ in range(ROUNDS) for row in speeds(settings, folder)]
    rows += against_known_delays(settings)
    with serve(settings) as server:
        ours, theirs = perplexities(settings, folder, server)
        rows.append({"measure": "perplexity, over the checkpoint's", "ours": ours, "peer": theirs})
        rows += against_guidellm(settings, server, options.guidellm, folder) if options.guidellm else ()
    common.publish("Serving", list(middle_rounds(rows)), options.out / "serving.json")


if __name__ == "__main__":
    main()
