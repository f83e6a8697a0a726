from functools import cache

import pytest


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a family's small random model."""
    from tests.vision_models import save_vision_model

    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp("vision"), family))
