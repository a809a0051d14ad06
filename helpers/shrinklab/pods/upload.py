from shrinklab.evaluation.verdict import require_pass
from shrinklab.pods import environment
from shrinklab.stages.upload import upload


def run(values: str) -> str:
    record = upload(environment.enter(values))
    require_pass(record)
    print(f"Stored at {record['url']}")
    return record["url"]
