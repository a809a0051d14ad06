import json
import subprocess
import sys
from collections import Counter

import kit
import pytest
import servers
from rigs import races


@pytest.mark.parametrize("release", races.RELEASES)
def test_fifty_races_each_leave_one_whole_model_or_none_marked_complete(release, tmp_path, monkeypatch):
    with servers.minio_of(races.RELEASES[release], tmp_path / "minio") as s3:
        kit.attach(monkeypatch, s3)
        results = json.loads(subprocess.check_output([sys.executable, races.__file__, tmp_path, "50", release]))
    print(f"MinIO {release}: {dict(Counter(results))}")
    assert len(results) == 50 and {"killed", "stalled", "undisturbed"} == {each.split(",")[0] for each in results}
