"""Scripted parts of a machine: its `nvidia-smi`, and a package index on loopback with hand-made wheels."""

import contextlib
import functools
import os
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

L4 = {"name": "NVIDIA L4", "compute_cap": "8.9", "memory.total": "23034", "memory.free": "22700"}
T4 = {"name": "Tesla T4", "compute_cap": "7.5", "memory.total": "15360", "memory.free": "15100"}


def put_on_path(monkeypatch, folder, name, text):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def nvidia_smi(monkeypatch, folder, driver="580.95.05", cards=(L4,)):
    """Put an nvidia-smi on PATH that answers queries about these cards. With no driver, it fails."""
    rows = [{"index": str(i), "uuid": f"GPU-{i}a", "driver_version": driver, **card} for i, card in enumerate(cards)]
    script = f"""#!{sys.executable} -S
import sys
if not {driver!r}:
    print("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.")
    sys.exit(9)
assert sys.argv[2:] == ["--format=csv,noheader,nounits"]
for row in {rows!r}:
    print(", ".join(row[field] for field in sys.argv[1].removeprefix("--query-gpu=").split(",")))
"""
    put_on_path(monkeypatch, folder, "nvidia-smi", script)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def wheel(index, name, version, files, entry_points=""):
    """Write a wheel of these files into an index's folder."""
    stem = f"{name.replace('-', '_')}-{version}"
    files = {
        **files,
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/entry_points.txt": f"[console_scripts]\n{entry_points}\n",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{stem}.dist-info/RECORD"])
    (index / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := index / name / f"{stem}-py3-none-any.whl", "w") as archive:
        for member, content in files.items():
            archive.writestr(member, content)
    return path


def without_package_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")


@contextlib.contextmanager
def package_index(monkeypatch, folder):
    """Serve a folder as the only package index, named by PIP_INDEX_URL. Caches go beside it."""
    folder.mkdir(exist_ok=True)
    without_package_settings(monkeypatch)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent / "cache"))
        try:
            yield folder
        finally:
            server.shutdown()
