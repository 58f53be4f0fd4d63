import pytest
from support.random_operations import SETUPS, Operations


def with_marks(setup):
    return pytest.param(setup, marks=[pytest.mark.slow] if "," in setup else [])


@pytest.mark.parametrize("setup", list(map(with_marks, SETUPS)))
def test_every_operation_leaves_the_cache_consistent(setup):
    walk = Operations(SETUPS[setup](), seed=0)
    walk.run(3000)
    assert walk.evicted > 1000
    if setup.startswith("write-"):
        assert walk.driver.host_hit_tokens > 0
