import pytest

from support.sandbox import USERS, account


@pytest.fixture(params=USERS)
def user(request):
    with account(request.param) as user:
        yield user
