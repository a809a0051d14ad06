"""The default limits, on real models: the default recipes pass, and plain rounding to 4 bits does not."""

import functools

import pytest

from shrinklab import evaluate, quantize
from shrinklab.config.settings import Settings

pytestmark = pytest.mark.slow
SEEDS = (0, 1, 2)


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """judged(size, **settings) gives a checkpoint and its evaluation. Work on equal inputs is reused."""
    workspace = functools.cache(tmp_path_factory.mktemp)

    def run(size, **changes):
        model_id = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        settings = Settings.of(profile="quick", workspace=workspace(size), model_id=model_id, **changes)
        return quantize(settings), evaluate(settings)

    return run


@pytest.mark.parametrize("eval_limit", [100, 20])
def test_plain_rounding_to_int4_does_not_pass(judged, eval_limit):
    _, record = judged("135M", quantization_type="int4", method="rtn", eval_limit=eval_limit, output_path="rounded")
    assert record.verdict.outcome == "fail" and "max_kl" in record.verdict.reasons


@pytest.mark.parametrize("quantization_type", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_the_default_recipes_pass_for_three_seeds(judged, size, quantization_type):
    """The defaults take every row of the bundled text, so each seed gives the same files, which are made once."""
    for seed in SEEDS:
        judged(size, quantization_type=quantization_type, seed=seed)[1].require_pass()


def test_int4_passes_when_the_seed_does_choose_the_rows(judged):
    """The smallest model at the fewest bits is the nearest to its limits."""
    digests = set()
    for seed in SEEDS:
        checkpoint, record = judged("135M", quantization_type="int4", num_calibration_samples=20, seed=seed)
        record.require_pass()
        digests.add(checkpoint.calibration.digest)
    assert len(digests) == len(SEEDS)
