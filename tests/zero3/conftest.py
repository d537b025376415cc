import pytest

from tests.support.ranks import Pools


@pytest.fixture(scope="package")
def ranks():
    """ZeRO-3 changes torch for the whole process, so these ranks serve no other tests."""
    pools = Pools()
    yield pools.run
    pools.close()
