import io
import sys

import pytest

from gptclf.data.reader import read_labelled
from gptclf.records.config import Reading


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    """Gives the location of the content. The name `-` puts it on standard input."""
    folder = tmp_path_factory.mktemp("files")

    def save(content, name="rows.csv"):
        content = content.encode() if isinstance(content, str) else content
        if name == "-":
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
            return name
        (folder / name).write_bytes(content)
        return folder / name

    with pytest.MonkeyPatch.context() as patch:
        yield save


@pytest.fixture(scope="module")
def read(save):
    def read(content, name="rows.csv", **options):
        return read_labelled(save(content, name), Reading(**options))

    return read
