"""A server of known delays, which speaks the OpenAI, TGI and Triton streams. It checks the load test's arithmetic."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

FIRST_TOKEN_S, PER_TOKEN_S = 0.2, 0.02


def _event(path: str, last: bool, count: int) -> dict[str, Any]:
    if path == "/generate_stream":
        return {"token": {"text": "a"}, "details": {"generated_tokens": count} if last else None}
    if path.startswith("/v2/"):
        return {"text_output": "a"}
    return {
        "choices": [{"text": "a", "finish_reason": "length" if last else None}],
        "usage": {"completion_tokens": count} if last else None,
    }


@contextmanager
def serving(fault: str = "", slots: int = 1000, seen: list[Any] | None = None) -> Iterator[str]:
    """With `fault` as `error` or `cut`, every other stream goes wrong after HTTP 200. Requests beyond `slots` queue."""
    requests, free = [] if seen is None else seen, threading.Semaphore(slots)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def log_message(self, *_: Any) -> None:
            pass

        def begin(self) -> None:
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()

        def chunk(self, text: str) -> None:
            self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

        def do_GET(self) -> None:
            self.begin()
            gauge = "# TYPE vllm:num_requests_waiting gauge\nvllm:num_requests_waiting 3\n"
            self.chunk(gauge if self.path == "/metrics" else '{"data": [{"id": "scripted"}]}')
            self.chunk("")

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.headers["Authorization"], body))
            options, faulty = body.get("parameters", body), fault and len(requests) % 2
            count = options.get("max_tokens") or options["max_new_tokens"]
            self.begin()
            with free:
                started = time.monotonic()
                for index in range(1 if faulty else count):
                    time.sleep(max(0, started + FIRST_TOKEN_S + index * PER_TOKEN_S - time.monotonic()))
                    self.chunk(f"data: {json.dumps(_event(self.path, index == count - 1, count))}\n\n")
            if faulty and fault == "error":
                self.chunk('data: {"error": {"message": "out of memory"}}\n\n')
            self.chunk("")

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
