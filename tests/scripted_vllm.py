"""A stand-in for the `vllm` program, which serves completions on loopback and notes what it is asked.

SCRIPTED_VLLM names the file for its notes. SCRIPTED_VLLM_FAULT is STAGE:MODEL: it then fails at `start`, `trial` or
`task` for a model whose name holds MODEL. It refuses the options and requests that vLLM 0.36's source refuses.
"""

import argparse
import fcntl
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FIELDS = {
    "model",
    "prompt",
    "max_tokens",
    "stop",
    "seed",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
}


def note(**event):
    with open(os.environ["SCRIPTED_VLLM"], "a") as file:
        file.write(json.dumps(event) + "\n")


def arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--served-model-name")
    parser.add_argument("--host", choices=["127.0.0.1"], required=True)
    parser.add_argument("--dtype", choices=["auto", "half", "float16", "bfloat16", "float", "float32"])
    parser.add_argument("--gpu-memory-utilization", type=float)
    for option in ("--port", "--max-model-len", "--tensor-parallel-size"):
        parser.add_argument(option, type=int)
    return parser.parse_args()


def main():
    given = arguments()
    stage, _, model = os.environ.get("SCRIPTED_VLLM_FAULT", "").partition(":")
    fault = stage if model in given.served_model_name else None
    note(event="start", **vars(given), usage_stats=not os.environ.get("VLLM_NO_USAGE_STATS"))
    gpu = os.open(os.environ["SCRIPTED_VLLM"] + ".gpu", os.O_CREAT)
    fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)  # one server at a time, as on one GPU
    if given.max_model_len > json.loads(Path(given.model, "config.json").read_text())["max_position_embeddings"]:
        raise ValueError("User-specified max_model_len is greater than the derived max_model_len")
    if fault == "start":
        print("Traceback (most recent call last):\nValueError: no kernel for this layer" + "\n  frame" * 9, flush=True)
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.reply(200 if self.path == "/health" else 404, {})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            kind = "trial" if isinstance(body["prompt"], str) else "task"
            note(event=kind, **body)
            too_long = len(body["prompt"]) + body["max_tokens"] > given.max_model_len
            if self.path != "/v1/completions" or body["model"] != given.served_model_name:
                self.reply(404, {"error": "not found"})
            elif too_long or set(body) - FIELDS or len(body.get("stop", [])) > 4:
                self.reply(400, {"error": "bad request"})
            elif fault == kind:
                self.reply(500, {"error": "no kernel image is available"})
            else:
                self.reply(200, {"choices": [{"text": " So #### 4"}], "usage": {"completion_tokens": 4}})

    ThreadingHTTPServer((given.host, given.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
