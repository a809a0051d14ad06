"""Where the kit's own files are, in a checkout or inside an installed wheel."""

from importlib import metadata
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
BUNDLED = PACKAGE / "bundled"
ROOT = PACKAGE / "kit" if (PACKAGE / "kit").is_dir() else PACKAGE.parent.parent
NOTEBOOKS = ROOT / "notebooks"
MATERIALS = ROOT / "lab-materials"
LOCK = ROOT / "requirements.txt"


def versions(*packages: str) -> dict[str, str]:
    """Return the installed version of each package."""
    return {name: metadata.version(name) for name in packages}
