import pytest

from graphkiln.runtime.processor import runnable_cpus


@pytest.fixture(
    params=[name for name in runnable_cpus() if not name.endswith(("v2", "vnni", "dotprod", "i8mm"))]
)
def cpu(request):
    """Runs a test once for each vector width that this machine has."""
    return request.param
