import json
import os

import pytest
import yaml

from support.gateway import cli
from support.sandbox import policy_of


@pytest.fixture
def kube(tmp_path):
    """Run `sandbox-gateway kube`. Its output is parsed into `.objects`, by kind and part."""

    def kube(parts=None, *argv, flags=(), env=None):
        path = tmp_path / "policy.yaml"
        path.write_text(json.dumps(policy_of(parts), indent=1))
        words = ["kube", path, "--name", "run", *flags, "--", *(argv or ["true"])]
        done = cli(*words, env={"PATH": os.defpath, **(env or {})})
        done.objects = {
            (item["kind"], item["metadata"]["name"].removeprefix("run-")): item
            for item in yaml.safe_load_all(done.stdout)
        }
        return done

    return kube
