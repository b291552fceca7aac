import pytest

from support.images import make_image_with_users
from support.sandbox import USERS, account


@pytest.fixture(scope="session")
def image():
    with account() as owner:
        yield make_image_with_users(owner.base)


@pytest.fixture(params=USERS)
def user(request):
    with account(request.param) as user:
        yield user.give_range()


@pytest.fixture
def as_root(image):
    def policy(process=(), **filesystem):
        return {
            "filesystem": {"read": [], "image": image, **filesystem},
            "process": {"user": "root", **dict(process)},
        }

    return policy
