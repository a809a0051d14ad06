"""A load test against servers that cut answers, fail, or echo the token, and on a machine with a proxy."""

import itertools
import json
import time
from contextlib import contextmanager
from urllib.parse import quote

import pytest
import servers

from shrinklab import load_test
from shrinklab.errors import LabError
from shrinklab.loadtest import metrics
from shrinklab.records.loadtest import Request
from shrinklab.report import plots_results, tables
from shrinklab.serving.server import Server

TOKEN = "sk-Zq8/wv+Xk41rT7=="
BRIEF = {"users": "1", "rates": "none", "load_seconds": 0.8, "warmup_seconds": 0, "output_tokens": 6}


@pytest.fixture
def brief(settings, s3):
    return settings.replace(**BRIEF)


def stream(tokens, ending="length"):
    last = {"choices": [{"text": "a", "finish_reason": ending}], "usage": {"completion_tokens": tokens}}
    return f"data: {json.dumps(last)}\n\n".encode(), 200


@contextmanager
def endpoint(*replies, listing=({"data": [{"id": "m"}]}, 200), seen=None):
    """A server that gives these replies in turn, each a body and a status."""
    turns = itertools.cycle(replies)

    class Handler(servers.Handler):
        def do_GET(self):
            (seen if seen is not None else []).append(self.path)
            self.reply(*listing)

        def do_POST(self):
            self.body()
            (seen if seen is not None else []).append(self.headers["Authorization"])
            time.sleep(0.02)
            self.reply(*next(turns))

    with servers.serving(Handler) as url:
        yield url


def request(start, end, error=None):
    return Request(start_s=start, first_token_s=start, end_s=end, output_tokens=6, lag_s=0, error=error)


@pytest.mark.parametrize(("count", "ranks"), [(1, []), (19, [50]), (20, [50, 95]), (100, [50, 95, 99])])
def test_a_percentile_needs_an_answer_beyond_it(settings, count, ranks):
    requests = [request(0, 1)] * count + [request(0, 1, "failures are no sample")] * 100
    level = metrics.summarise(requests, metrics.Window(0, 1), settings.load)
    for name in ("ttft", "tpot", "latency"):
        assert [rank for rank in (50, 95, 99) if getattr(level, f"{name}_p{rank}_ms") is not None] == ranks


def test_a_request_that_hangs_from_the_warm_up_is_a_failure(settings):
    level = metrics.summarise([request(0.5, 120, "time-out")], metrics.Window(1, 5), settings.load)
    assert level.failures == "1 of 1 failed" and level.cost_per_million_tokens is None


@pytest.mark.slow
def test_cut_answers_are_failures_and_each_chart_shows_them(brief):
    with endpoint(stream(6), stream(4), stream(6, "abort"), stream(3, "stop")) as url:
        record = load_test(brief, endpoint=url, rates="10")
    for level in record.levels:
        raw = [Request.model_validate_json(line) for line in (record.raw / level.file).read_text().splitlines()]
        assert {(each.output_tokens, each.error) for each in raw} == {
            (6, None),
            (3, None),
            (0, "the answer was cut short at 4 of 6 tokens (length)"),
            (0, "the answer was cut short at 6 of 6 tokens (abort)"),
        }
        assert level.failures in tables.load_test(record).note
    panels = plots_results.load_test(record).axes
    assert len(panels) == 3 and all(any("failed" in text.get_text() for text in panel.texts) for panel in panels)


@pytest.mark.slow
def test_answers_too_long_for_the_server_are_refused_before_any_load(evaluated, s3):
    with pytest.raises(LabError, match="has room for 1,024 tokens .* answers of 2,100 .* Lower output_tokens"):
        load_test(evaluated, output_tokens=2100)
    assert not list(evaluated.workspace.glob("records/*/load-test/*/*user*"))


def test_vllms_context_length_is_read():
    with endpoint(listing=({"data": [{"id": "m", "max_model_len": 4096}]}, 200)) as url:
        assert Server(url, "m", "vLLM").context_length() == 4096


ECHOES = [f"bad key {TOKEN}", f"bad key {quote(TOKEN, safe='')}", TOKEN.replace("/", "\\/"), f"{TOKEN[:12]}***"]


def leaks(text):
    return any(piece in text for piece in ("Zq8", "Xk41rT7"))


@pytest.mark.slow
def test_an_echoed_token_reaches_no_file_and_no_message(brief, monkeypatch, capsys):
    monkeypatch.setenv("ENDPOINT_TOKEN", f"{TOKEN}\r")
    replies = [(ECHOES[0].encode(), 401), *((echo.encode(), 500) for echo in ECHOES)]
    in_stream = (f"data: {json.dumps({'error': ECHOES[0]})}\n\n".encode(), 200)
    with endpoint(stream(6), *replies, in_stream, seen=(seen := [])) as url:
        record = load_test(brief, endpoint=url, load_seconds=1.5)
    files = [path for path in brief.workspace.rglob("*") if path.suffix in (".log", ".json", ".jsonl")]
    assert record.levels[0].errors >= 6 and f"Bearer {TOKEN}" in seen
    assert not leaks("".join([*capsys.readouterr(), *(path.read_text() for path in files)]))


@pytest.mark.parametrize(("echo", "status"), [(ECHOES[0], 401), *((echo, 400) for echo in ECHOES)])
def test_a_refusal_is_quoted_without_the_token(echo, status):
    with endpoint(listing=(echo.encode(), status)) as url, pytest.raises(LabError, match=f"HTTP {status}") as caught:
        Server(url, "", "", token=TOKEN).models()
    assert not leaks(str(caught.value))


def test_a_token_that_no_header_can_hold_or_one_in_the_address_is_refused_unseen(settings):
    for attempt in (
        lambda: Server("http://127.0.0.1:1", "", "", token=f"{TOKEN}\nmore"),
        lambda: settings.replace(endpoint=f"http://127.0.0.1:1/v1?key={TOKEN}"),
    ):
        with pytest.raises(LabError) as caught:
            attempt()
        assert not leaks(str(caught.value))


@pytest.mark.slow
def test_loopback_requests_go_to_no_proxy(settings, monkeypatch):
    with endpoint((b"", 502), seen=(proxied := [])) as proxy, endpoint(stream(6)) as url:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy)
        (level,) = load_test(settings, **BRIEF, endpoint=url.replace("127.0.0.1", "localhost")).levels
    assert level.requests and not level.errors and not proxied
