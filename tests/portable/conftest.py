import pytest

import pixie_fast


@pytest.fixture(autouse=True)
def portable():
    with pixie_fast.backend("torch"):
        yield
