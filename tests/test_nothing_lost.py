"""A short run of the state machine. tests/acceptance/ has the long one."""

import lab_machine
import pytest


@pytest.mark.slow
def test_nothing_is_lost_and_nothing_is_published_without_a_pass(tmp_path, tiny, store):
    tally = lab_machine.run(tmp_path, tiny(), store, number=1, runs=2, steps=16)
    assert {"quantize done", "evaluate done", "upload done", "reset done"} <= tally.keys()
    assert any(outcome.endswith("stopped") for outcome in tally)
