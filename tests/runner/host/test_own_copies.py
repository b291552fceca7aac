"""A grant that is the sandbox's own copy keeps its masks, and needs no other guard."""

import json

import pytest

from sandbox_policy.load.loader import parse_policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.files import Files
from support.files import filesystem, repository
from support.sandbox import policy_of


def test_it_has_masks_alone_and_must_be_a_copy(anyone, monkeypatch):
    repository(anyone, {".env": "", ".github/ci.yml": ""})
    monkeypatch.chdir(work := str(anyone.work))
    policy = parse_policy(json.dumps(policy_of(filesystem(absent=[".env"]))))
    shared, own = Files(policy, str(anyone.tmp)), Files(policy, str(anyone.tmp))
    shared.guard([], [])
    own.guard([], [], own={work})
    for path in (".github/ci.yml", ".git/config", ".git/hooks"):
        assert own.grants.writable(f"{work}/{path}")
        assert not shared.grants.writable(f"{work}/{path}")
    assert own.guards.hidden == shared.guards.hidden == {f"{work}/.env"}
    assert shared.guards.reserved
    assert not own.guards.reserved
    with pytest.raises(SandboxError, match="is not a copy"):
        own.handoff()
