import shutil

import pytest

from support.sandbox import account


@pytest.fixture
def user():
    with account() as user:
        yield user


@pytest.fixture
def program():
    def find(name):
        path = shutil.which(name)
        assert path, f"this test needs {name} on PATH"
        return path

    return find
