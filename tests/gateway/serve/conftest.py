import pytest

from support.origin import Origin


@pytest.fixture
def origin(tmp_path):
    with Origin(tmp_path) as origin:
        yield origin
