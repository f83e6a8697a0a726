from contextlib import closing
from functools import cache

import pytest

from jobs.store import JobStore
from tests.images.server import ImageServer


@pytest.fixture
def server():
    with closing(ImageServer()) as server:
        yield server


@pytest.fixture
def store(tmp_path):
    return JobStore(tmp_path / "home")


@pytest.fixture
def root(tmp_path):
    """A folder for --media-root."""
    (tmp_path / "media").mkdir()
    return tmp_path / "media"


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a family's small random model."""
    from tests.vision_models import save_vision_model

    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp("vision"), family))
