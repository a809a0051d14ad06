"""Start a model server only if its folder holds one whole model. Usage: FOLDER COMMAND...

KServe downloads whatever is below a prefix, also in the middle of an upload. This file is the command of the server's
container, so it uses the standard library alone, and writes nothing.
"""

import hashlib
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MANIFEST = "shrinklab-manifest.json"
VARIABLE = "MODEL_SHA256"  # JSON: the digests that were deployed, by file
REFUSED = 65
# The files that change what a server loads.
LOADED = re.compile(
    r".*\.(safetensors|index\.json|jinja)|(\w*config|tokenizer|vocab|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.json|tokenizer\.model|merges\.txt"
)


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    if path.is_file():  # KServe does not download an empty file
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def fault(folder: Path) -> str:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        files = {name: entry["sha256"] for name, entry in manifest["files"].items()}
    except (OSError, ValueError, KeyError, TypeError):
        return "it has no manifest"
    if not manifest.get("complete"):
        return "it was withdrawn" if manifest.get("withdrawn") else "an upload was replacing it"
    if json.loads(os.environ.get(VARIABLE, "null")) not in (None, files):
        return "it has been replaced since it was deployed"
    with ThreadPoolExecutor(4) as pool:
        found = dict(pool.map(lambda name: (name, sha256(folder / name)), files))
    wrong = [name for name in files if found[name] != files[name]]
    wrong += [path.name for path in folder.iterdir() if path.name not in files and LOADED.fullmatch(path.name)]
    return f"{wrong[0]} is missing, or is not this model's" if wrong else ""


if __name__ == "__main__":
    if cause := fault(Path(sys.argv[1])):
        print(f"The downloaded model is not served: {cause}. Once it is uploaded, deploy it again.", file=sys.stderr)
        sys.exit(REFUSED)
    os.execvp(sys.argv[2], sys.argv[2:])
