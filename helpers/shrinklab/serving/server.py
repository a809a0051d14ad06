"""A running model server, wherever it is, and a client for its OpenAI API."""

import json
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

import requests

from shrinklab.errors import LabError
from shrinklab.records import JsonObject

LOOPBACK = "127.0.0.1"
LOOPBACK_NAMES = re.compile(r"(.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1")
NO_PROXY = dict.fromkeys(("http", "https", "all"), "")  # as requests' `proxies`, it overrides the environment's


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

    def __post_init__(self) -> None:
        self.token = self.token.strip()
        if not re.fullmatch(r"[!-~]*", self.token):
            raise LabError(
                f"The token for {self.url} holds a space, a line break or a character that is not ASCII. "
                "Give the token alone, without `Bearer`."
            )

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
                proxies=dict(NO_PROXY) if LOOPBACK_NAMES.fullmatch(urlsplit(self.url).hostname or "") else None,
                verify=self.ca_bundle,
                stream=True,
                timeout=(10, 300),
            )
        except requests.RequestException as error:
            raise LabError(f"Cannot reach {self.url} ({self._quoted(error)}). Is its server running?") from None
        if self.token and response.status_code in (401, 403):
            raise LabError(f"{self.url} refuses the token (HTTP {response.status_code}). Give one that it accepts.")
        if not response.ok:
            raise LabError(f"{self.url}{path} answers HTTP {response.status_code}: {self._quoted(response.text)}")
        return response

    def _quoted(self, said: object) -> str:
        """Shorten a server's words, and blank each that holds a piece of the token, which it may echo in any form."""
        pieces = {self.token[start : start + 6] for start in range(max(1, len(self.token) - 5))} - {""}
        words = str(said)[:2000].split()
        return " ".join("..." if any(piece in word for piece in pieces) else word for word in words)[:300]

    def models(self) -> dict[str, JsonObject]:
        """Return what the server says of each model that it lists, by name."""
        with self.request("/v1/models") as response, suppress(ValueError, KeyError, TypeError):
            if listed := {str(model["id"]): model for model in response.json()["data"]}:
                return listed
        raise LabError(f"{self.url}/v1/models lists no model. Check the address, or set endpoint_model.")

    def context_length(self) -> int | None:
        """Return the most tokens that a prompt and its answer may have together, if vLLM or llama.cpp says."""
        with suppress(LabError):
            model = self.models().get(self.model, {})
            return model.get("max_model_len") or (model.get("meta") or {}).get("n_ctx")
        return None

    def complete(self, body: JsonObject) -> JsonObject:
        """Ask for a text completion, and return the whole answer."""
        with self.request("/v1/completions", body) as response:
            try:
                answer = response.json()
            except requests.RequestException as error:
                raise LabError(f"The answer of {self.url} is cut off or not JSON ({self._quoted(error)}).") from None
        if not answer.get("choices"):
            raise LabError(f"{self.url} gave no completion: {self._quoted(answer)}")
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
                        raise LabError(f"The server gave up: {self._quoted(event['error'])}")
                    yield event
        raise LabError("The answer was cut off. See whether the server is still running.")

    def chat(self, messages: list[dict[str, str]], max_tokens: int = 128) -> Iterator[str]:
        """Ask for a chat completion, and yield the answer's text as it arrives."""
        for event in self.events(messages, max_tokens):
            yield from filter(None, (choice["delta"].get("content") for choice in event["choices"]))
