import os
import shutil
from pathlib import Path

import pytest

from tests.deploy.images import buildah_in


@pytest.fixture(scope="session")
def buildah(tmp_path_factory):
    """Its layers are thrown away, unless $IMAGE_CACHE names a folder to keep them in."""
    kept = os.environ.get("IMAGE_CACHE")
    folder = Path(kept or tmp_path_factory.mktemp("images"))
    folder.mkdir(exist_ok=True)
    try:
        with buildah_in(folder) as command:
            yield command
    finally:
        if not kept:
            shutil.rmtree(folder)
