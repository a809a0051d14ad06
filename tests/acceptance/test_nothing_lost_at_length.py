"""The state machine of tests/lab_machine.py, for several hundred actions with each seed."""

import lab_machine
import pytest


@pytest.mark.parametrize("number", [2, 3, 4])
def test_nothing_is_lost_and_nothing_is_published_without_a_pass(tmp_path, tiny, store, number):
    tally = lab_machine.run(tmp_path, tiny(), store, number, runs=10, steps=30)
    print(*sorted(tally.items()), sep="\n")
    assert all(tally[f"{stage} {end}"] for stage in ("quantize", "evaluate", "upload") for end in ("done", "stopped"))
