import pytest


@pytest.fixture(params=["ref", "cpu"])
def target(request):
    """Runs a test once on every target."""
    return request.param


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
