from contextlib import ExitStack, closing

import pytest

from support.datapath import HOST, Rig, Scripted
from support.origin import Origin, Upstreams


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def upstreams(tmp_path):
    upstreams = Upstreams(tmp_path)
    upstreams.add(HOST)
    return upstreams


@pytest.fixture
def origin(tmp_path):
    with Origin(tmp_path) as origin:
        origin.authority = f"{HOST}:{origin.port}"
        yield origin


@pytest.fixture
def rig(upstreams, stack):
    return lambda *rules, **more: stack.enter_context(closing(Rig(upstreams, rules, **more)))


@pytest.fixture
def scripted(upstreams, stack):
    def make(script, tls=True, alpn="http/1.1", **more):
        context = upstreams.authority.new_context([HOST], (alpn,)) if tls else None
        return stack.enter_context(closing(Scripted(script, context, **more)))

    return make
