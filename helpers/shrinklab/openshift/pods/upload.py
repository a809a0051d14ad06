"""The upload step."""

from shrinklab.api.upload import upload
from shrinklab.openshift.pods import environment


def run(values: str) -> str:
    record = upload(environment.enter(values))
    record.require_pass()
    print(f"Stored at {record.url}")
    return record.url
