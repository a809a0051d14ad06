"""A running model server, wherever it is, and a client for its OpenAI API."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import requests

from shrinklab.errors import LabError, first_line
from shrinklab.records import JsonObject

LOOPBACK = "127.0.0.1"


@dataclass
class Server:
    """A model server's address, and a client for it.

    A server that this process started stops with `stop`, at the end of a `with` block, or when this process dies.
    """

    url: str
    model: str
    engine: str
    api: str = "openai"  # a load test can also drive "tgi" and "triton"
    token: str = field(default="", repr=False)
    ca_bundle: str | bool = field(default=True, repr=False)  # a CA file, or True for the system's
    process: subprocess.Popen[bytes] | None = field(default=None, repr=False)
    cleanup: ExitStack = field(default_factory=ExitStack, repr=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.cleanup.close()

    def wait(self) -> None:
        if self.process and self.process.wait():
            raise LabError(f"The server stopped with status {self.process.returncode}. Its log is in the workspace.")

    def request(self, path: str, body: Any = None) -> requests.Response:
        """GET a path, or POST a JSON body to it."""
        try:
            response = requests.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {self.token}"} if self.token else {},
                proxies={"no_proxy": LOOPBACK} if self.process else None,
                verify=self.ca_bundle,
                stream=True,
                timeout=(10, 300),
            )
        except requests.RequestException as error:
            raise LabError(f"Cannot reach {self.url} ({first_line(error)}). Is its server running?") from None
        if not response.ok:
            raise LabError(f"{self.url}{path} answers HTTP {response.status_code}: {response.text[:300]}")
        return response

    def complete(self, body: JsonObject) -> JsonObject:
        """Ask for a text completion, and return the whole answer."""
        with self.request("/v1/completions", body) as response:
            try:
                answer = response.json()
            except requests.RequestException as error:
                raise LabError(f"The answer of {self.url} is cut off or not JSON ({first_line(error)}).") from None
        if not answer.get("choices"):
            raise LabError(f"{self.url} gave no completion: {str(answer)[:300]}")
        return answer

    def events(self, messages: list[dict[str, str]], max_tokens: int = 128) -> Iterator[JsonObject]:
        """Ask for a chat completion, and yield each event of the streamed answer."""
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        with self.request("/v1/chat/completions", body | {"stream_options": {"include_usage": True}}) as response:
            for line in response.iter_lines(chunk_size=None):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    if "error" in (event := json.loads(line[5:])):
                        raise LabError(f"The server gave up: {event['error']}")
                    yield event
        raise LabError("The answer was cut off. See whether the server is still running.")

    def chat(self, messages: list[dict[str, str]], max_tokens: int = 128) -> Iterator[str]:
        """Ask for a chat completion, and yield the answer's text as it arrives."""
        for event in self.events(messages, max_tokens):
            yield from filter(None, (choice["delta"].get("content") for choice in event["choices"]))
