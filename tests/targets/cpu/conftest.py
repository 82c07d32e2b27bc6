import pytest

from graphkiln.runtime.system import runnable_cpus


@pytest.fixture(
    params=[
        name for name in runnable_cpus() if name not in ("x86-64-v2", "x86-64-v4-vnni", "armv8.2-a-dotprod")
    ]
)
def cpu(request):
    """Runs a test once for each vector width that this machine has."""
    return request.param
