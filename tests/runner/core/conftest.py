import pytest

from sandbox_runner import Sandbox
from support.origin import Origin
from support.sandbox import USERS, account, policy_of


@pytest.fixture
def user():
    with account() as user:
        yield user


@pytest.fixture(params=USERS)
def anyone(request):
    with account(request.param) as user:
        yield user


@pytest.fixture
def origin(user):
    with Origin(user.base / "origin") as origin:
        yield origin


@pytest.fixture
def make(user, monkeypatch):
    """Makes a Sandbox in this process, with the test's own home and TMPDIR."""
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    for name in ("HOME", "TMPDIR", "PATH"):
        monkeypatch.setenv(name, user.env[name])
    return lambda parts=None, **options: Sandbox(policy_of(parts), workdir=user.work, **options)


@pytest.fixture(scope="module")
def box():
    with account() as user, Sandbox(policy_of(), workdir=user.work) as box:
        yield box
