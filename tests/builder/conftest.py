import pytest

from tests.support.builds import forget_compiled, new_home


@pytest.fixture(scope="session")
def _other_home(tmp_path_factory):
    return new_home(tmp_path_factory.mktemp("homes") / "a-longer-path-than-the-usual-home-has")


@pytest.fixture
def other_home(_other_home):
    """The environment for a second machine: its own toolchains, and nothing compiled."""
    forget_compiled(_other_home)
    return _other_home
