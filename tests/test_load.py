import json

import kit
import pytest
from tokenizers import Tokenizer

from benchmarks import scripted
from shrinklab import load_test
from shrinklab.data import texts
from shrinklab.errors import LabError
from shrinklab.loadtest import metrics, prompts
from shrinklab.openshift import locust_pods
from shrinklab.records.loadtest import Request
from shrinklab.storage import folders


@pytest.fixture
def brief(settings, s3):
    return settings.replace(users="2", rates="none", load_seconds=1.2, warmup_seconds=0.3, output_tokens=6)


def raw(record, index=0):
    return list(texts.read_table(record.raw / record.levels[index].file))


def choose(settings, tokenizer):
    return prompts.choose(kit.reader(settings).prompts(settings.load.prompts_data), settings.load, tokenizer).texts


def test_the_formulas(settings):
    def request(start, first=0.2, error=None):
        return Request(
            start_s=start, first_token_s=start + first, end_s=start + 1, output_tokens=41, lag_s=0.001, error=error
        )

    requests = [
        request(0, first=0.9),
        *map(request, range(1, 10)),
        request(10, first=0.6),
        request(5, error="cut"),
        request(11),
    ]
    level = metrics.summarise(
        requests, metrics.Window(1, 10), settings.replace(max_ttft_ms=500, cost_per_hour=3.6).load
    )
    expected = {
        "requests": 11,
        "errors": 1,
        "ttft_p50_ms": 200,
        "tpot_p50_ms": 20,
        "latency_max_ms": 1000,
        "output_tokens_per_s": 41,
    }
    expected |= {
        "goodput_per_s": 0.9,
        "requests_per_s": 1,
        "cost_per_million_tokens": 1000 / 41,
        "generator_lag_max_ms": 1,
    }
    assert {name: getattr(level, name) for name in expected} == pytest.approx(expected)


def test_prompts_are_filtered_and_seeded(settings, tiny, tmp_path):
    tokenizer = Tokenizer.from_file(str(tiny() / "tokenizer.json"))
    first, again, other = (choose(settings.replace(seed=seed, num_prompts=20), tokenizer) for seed in (1, 1, 2))
    assert first == again != other and all(8 <= len(tokenizer.encode(prompt)) - 1 <= 48 for prompt in first)
    (tmp_path / "share.json").write_text(
        json.dumps([{"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": "x"}]} for p in first])
    )
    (tmp_path / "lines.txt").write_text("\n".join(first))
    (tmp_path / "spaced.txt").write_text("\n\n".join(first))
    for name in ("share.json", "lines.txt", "spaced.txt"):
        assert sorted(choose(settings.replace(prompts_data=tmp_path / name), tokenizer)) == sorted(first)
    with pytest.raises(LabError, match="Widen"):
        choose(settings.replace(min_prompt_tokens=5000, max_prompt_tokens=6000), tokenizer)


@pytest.mark.parametrize("api", ["openai", "tgi", "triton"])
@pytest.mark.slow
def test_each_api_is_timed_to_the_end_of_its_stream(brief, s3, monkeypatch, api):
    monkeypatch.setenv("ENDPOINT_TOKEN", "t0ken")
    with scripted.serving(seen=(seen := [])) as url:
        record = load_test(
            brief.replace(endpoint=url, endpoint_api=api, endpoint_model="m" if api == "triton" else None)
        )
    requests = raw(record)
    assert len(requests) == len(seen) and {(r["error"], r["output_tokens"]) for r in requests} == {(None, 6)}
    # The server cannot be early, so these hold on a machine of any speed.
    assert all(r["first_token_s"] - r["start_s"] >= 0.2 and r["end_s"] - r["start_s"] >= 0.3 for r in requests)
    assert {token for token, _ in seen} == {"Bearer t0ken"} and len({json.dumps(body) for _, body in seen}) == len(seen)
    assert record.levels[0].server_samples[0]["vllm:num_requests_waiting"] == 3
    assert {"prompts.jsonl", "load-test.json", record.levels[0].file} == folders.require_complete(
        s3, record.url.split("/", 3)[3][:-1]
    ).files.keys()
    assert not [path for path in brief.workspace.rglob("*") if path.is_file() and b"t0ken" in path.read_bytes()]


@pytest.mark.parametrize(("fault", "message"), [("error", "out of memory"), ("cut", "cut short")])
@pytest.mark.slow
def test_a_bad_stream_inside_http_200_is_a_failure(brief, fault, message):
    with scripted.serving(fault) as url:
        (level,) = load_test(brief.replace(endpoint=url, users="1")).levels
    assert 0 < level.errors < level.requests and message in level.first_error and level.latency_max_ms >= 300


@pytest.mark.slow
def test_a_dead_endpoint_is_an_error(brief):
    with scripted.serving() as url:
        pass
    with pytest.raises(LabError, match="Every request"):
        load_test(brief.replace(endpoint=url, endpoint_model="m"))


@pytest.mark.slow
def test_a_master_and_two_workers_share_the_arrivals(brief):
    with scripted.serving() as url:
        record = load_test(brief.replace(endpoint=url, locust_workers=2, rates="5,10", load_seconds=2.7))
    assert [sorted(request["number"] for request in raw(record, index)) for index in (1, 2)] == [
        list(range(15)),
        list(range(30)),
    ]


@pytest.mark.slow
def test_the_sweep_stops_at_saturation(brief):
    with scripted.serving(slots=2) as url:
        levels = load_test(brief.replace(endpoint=url, rates="auto", load_seconds=3)).levels
    assert levels[-1].saturated and not any(level.saturated for level in levels[1:-1]) and len(levels) > 2


@pytest.mark.slow
def test_answers_that_outlast_the_window_are_still_measured(brief):
    with scripted.serving() as url:
        hasty = brief.replace(endpoint=url, rates="10", warmup_seconds=0.05, load_seconds=0.1)
        users, arrivals = load_test(hasty).levels
    assert users.requests == 2 and users.latency_p50_ms >= 300
    assert users.output_tokens_per_s * users.window_s[1] == pytest.approx(2 * 6)
    assert arrivals.window_s[0] >= 0.3 and arrivals.requests >= 11


def test_the_cluster_accepts_locusts_manifests_and_one_command_removes_them(cluster):
    for manifest in locust_pods.manifests(2):
        cluster.apply(manifest)
    assert len(locust_pods.remove(cluster.namespace)) == 5 and not cluster.find("deployments")
