"""A Python environment that holds only what a pod would install, made of links into this one."""

import io
import os
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from shrinklab.openshift import requirements, wheel


def make(folder, step):
    """Unpack the kit's wheel, and link in exactly the pins that the step would install."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    zipfile.ZipFile(io.BytesIO(wheel.build().content)).extractall(site)
    for requirement in map(Requirement, requirements.for_step(step)):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        distribution = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(distribution.version)
        for file in distribution.read_text("RECORD").splitlines():
            name = file.rsplit(",", 2)[0].strip('"')
            source, link = distribution.locate_file(name), site / name
            if not name.startswith("..") and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(source)
    return folder / "bin" / "python"
