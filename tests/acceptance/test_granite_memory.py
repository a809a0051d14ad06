"""Granite 3.2 2B's shapes with the workshop profile, on the simulated GPU."""

import pytest
from rigs import on_gpu


@pytest.mark.slow
@pytest.mark.parametrize("card", ["L4", "T4"])
@pytest.mark.parametrize("quantization_type", ["int8", "int4"])
def test_each_stage_fits_the_card_and_the_checks_estimate_is_within_15_percent(tmp_path, card, quantization_type):
    for stage, counts in on_gpu.run("granite_shapes", tmp_path, card, quantization_type).items():
        assert not counts.get("refusals") and not counts.get("host_forwards"), stage
        assert counts["estimate"] == pytest.approx(counts["peak"], rel=0.15), stage


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_5_text"])
def test_the_estimate_holds_for_hybrids_too(tmp_path, family):
    for stage, counts in on_gpu.run("granite_shapes", tmp_path, "L4", "int4", family).items():
        assert not counts.get("host_forwards"), stage
        assert counts["estimate"] == pytest.approx(counts["peak"], rel=0.15), stage
