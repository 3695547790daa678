import pytest

from pixie_fast.model import plain


@pytest.fixture
def refusals(monkeypatch):
    """Lists each module that leaves the fused route."""
    found, weights = [], plain.weights

    def recorded(root, *rest):
        result = weights(root, *rest)
        found.extend([root] if result is None else [])
        return result

    monkeypatch.setattr(plain, "weights", recorded)
    return found
