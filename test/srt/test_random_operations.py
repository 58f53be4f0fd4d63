import pytest
from random_operations import SETUPS, Operations


@pytest.mark.parametrize("setup", SETUPS)
def test_every_operation_leaves_the_cache_consistent(setup):
    walk = Operations(SETUPS[setup](), seed=0)
    walk.run(3000)
    assert walk.evicted > 1000
    if setup.startswith("write-"):
        assert walk.driver.host_hit_tokens > 0
