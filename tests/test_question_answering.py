import psutil
import pytest
import requests

from shrinklab.config.settings import Settings
from shrinklab.notebook import serving

pytestmark = pytest.mark.slow
TEXT = "The café was opened by Zoë O'Neill-Åberg in 1987."
FILLER = "The weather that week was mild, and nothing else of note took place. " * 150


@pytest.fixture(scope="module", params=[False, True], ids=["float32", "int8"])
def server(request, tmp_path_factory):
    with serving.start_qa(
        Settings.of(profile="quick", workspace=tmp_path_factory.getbasetemp() / "qa"), request.param
    ) as started:
        yield started


def test_v1_keeps_spelling_reads_long_passages_and_drops_no_instance(server):
    instances = [
        {"text": TEXT, "questions": ["Who opened the café?", "When was the café opened?"]},
        {"text": FILLER + "The café was opened in 2003.", "questions": ["When was the café opened?"]},
    ]
    assert server.request("/v1/models/qa:predict", {"instances": instances}).json() == {
        "predictions": {
            "Who opened the café?": "Zoë O'Neill-Åberg",
            "When was the café opened?": "1987",
            "When was the café opened? (2)": "2003",
        }
    }


def test_v2_gives_scores(server):
    inputs = [
        {"name": n, "shape": [1], "datatype": "BYTES", "data": [d]}
        for n, d in (("text", TEXT), ("questions", "When was it opened?"))
    ]
    answers, scores = server.request("/v2/models/qa/infer", {"inputs": inputs}).json()["outputs"]
    assert answers["data"] == ["1987"] and 0.5 < scores["data"][0] <= 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "instances"),
        ([1], "instances"),
        ({"instances": []}, "1 to 256"),
        ({"instances": [{"text": TEXT, "questions": "Who?"}]}, "as a list"),
        ({"instances": [{"questions": ["Who?"]}]}, "must be a string"),
        ({"instances": [{"text": TEXT, "questions": ["why " * 200]}]}, "over 128 tokens"),
        ({"instances": [{"text": TEXT, "questions": ["Who?"] * 257}]}, "1 to 256"),
        ({"instances": [{"text": "a" * 2_100_000, "questions": ["Who?"]}]}, "2,000,000 bytes"),
    ],
)
def test_a_bad_request_gets_a_4xx_with_its_cause(server, body, cause):
    response = requests.post(f"{server.url}/v1/models/qa:predict", json=body)
    assert 400 <= response.status_code < 500 and cause in response.text


def test_it_listens_on_loopback_only(server):
    assert {each.laddr.ip for each in psutil.Process(server.process.pid).connections() if each.status == "LISTEN"} == {
        "127.0.0.1"
    }
