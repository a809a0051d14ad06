"""pip's configuration, as uv takes it. It uses the standard library alone, since it runs before any install."""

import ast
import os
import subprocess
import sys
from pathlib import Path

# pip's option, uv's variable, and the separator that uv expects between several values.
_VARIABLES = (
    ("index-url", "UV_DEFAULT_INDEX", None),
    ("extra-index-url", "UV_EXTRA_INDEX_URL", " "),
    ("find-links", "UV_FIND_LINKS", ","),
    ("trusted-host", "UV_INSECURE_HOST", " "),
    ("client-cert", "SSL_CLIENT_CERT", None),
    ("proxy", "HTTP_PROXY", None),
    ("proxy", "HTTPS_PROXY", None),
)


def from_pip(python: Path | str = sys.executable) -> tuple[list[str], dict[str, str]]:
    """Return the options and variables that make `uv pip` use this Python's pip's indexes and certificates.

    uv reads neither pip's files nor its variables. A variable of uv's own that is already set is left to stand.
    """
    pip = _pip_settings(python)
    # pip tries every index for a version. uv would stop at the first that knows the package's name.
    variables = {"UV_INDEX_STRATEGY": "unsafe-first-match", "UV_TLS_CA_STORE": "system,bundled"}
    for option, variable, separator in _VARIABLES:
        if value := pip.get(option):
            variables[variable] = separator.join(value.split()) if separator else value
    if "UV_INDEX_URL" in os.environ:
        variables.pop("UV_DEFAULT_INDEX", None)
    options = ["--cert", os.path.expanduser(pip["cert"])] if pip.get("cert") else []
    if pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        options.append("--no-index")
    return options, {name: value for name, value in variables.items() if name not in os.environ}


def _pip_settings(python: Path | str) -> dict[str, str]:
    """Return the options that `pip install` would use. With no pip installed, only its variables count."""
    listed = subprocess.run([python, "-m", "pip", "config", "list"], capture_output=True, encoding="utf-8").stdout
    entries = dict(line.split("=", 1) for line in listed.splitlines() if "=" in line)
    settings = {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.")
        for key, value in entries.items()
        if key.startswith(section)
    }
    given = {name: value for name, value in os.environ.items() if name.startswith("PIP_") and value}
    return settings | {name.removeprefix("PIP_").lower().replace("_", "-"): value for name, value in given.items()}
