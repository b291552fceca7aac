import pytest

from support.sandbox import USERS, account


@pytest.fixture(params=USERS)
def user(request):
    with account(request.param) as user:
        yield user


@pytest.fixture
def anyone():
    """For behaviour that does not depend on who starts the run."""
    with account() as user:
        yield user
