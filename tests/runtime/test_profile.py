from graphkiln.runtime.profile import KernelProfile, Profile


def test_a_profile_shows_totals_by_kind_and_then_the_slowest_kernels():
    maps = [KernelProfile("Map", (f"Relu 'r{n}'",), n * 1e-3, 0, 1e6) for n in range(1, 31)]
    product = KernelProfile("Product", ("MatMul 'm'", "Add 'a'", "Relu 'r'"), 35e-3, 7e8, 1e6)
    totals, slowest, _ = str(Profile(0.5, (*maps, product), 1, 100, 10)).split("\n\n")
    assert [line.split() for line in totals.splitlines()[1:]] == [
        ["465.0000", "93.0%", "0.0", "0.1", "1%", "Map", "30"],
        ["35.0000", "7.0%", "20.0", "0.0", "20%", "Product", "1"],
        ["500.0000", "in", "all"],
    ]
    _, first, second, *_, last = slowest.splitlines()
    assert first.endswith("MatMul 'm', Add 'a', +1") and second.endswith("Relu 'r30'")
    assert last.split() == ["66.0000", "in", "11", "more"]


def test_a_profile_of_no_kernels_prints():
    assert "0.0000 in all" in str(Profile(0, (), 1, 100, 10))
