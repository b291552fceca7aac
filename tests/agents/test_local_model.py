"""The documented example: Aider, llama.cpp and a small real model."""

import contextlib
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from support.backends import KEY
from support.sandbox import CHECKOUT, SYSTEM_PATH, wait_for

TASK = "Replace the word Hello with Goodbye in greet.py."


@pytest.fixture
def port(tmp_path, program):
    model, log = tmp_path / "model.gguf", tmp_path / "server.log"
    subprocess.run([sys.executable, Path(__file__).with_name("small_model.py"), model], check=True)
    command = [program("llama-server"), "-m", model, "--alias", "local", "--port", "0"]
    command += ["--n-predict", "80", "--threads", "1"]
    with (
        log.open("w") as file,
        subprocess.Popen(command, env={"LLAMA_API_KEY": KEY}, stdout=file, stderr=file) as server,
    ):

        def ready():
            assert server.poll() is None, log.read_text()
            found = re.search(r"listening on http://127.0.0.1:(\d+)", log.read_text())
            with contextlib.suppress(OSError):
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                if found and direct.open(f"http://127.0.0.1:{found[1]}/health"):
                    return found[1]
            return None

        try:
            yield wait_for(ready, "llama-server", 300)
        finally:
            server.kill()


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_aider_works_with_llama_cpp(user, port, program):
    aider = Path(program("aider")).resolve()
    policy = (CHECKOUT / "config/examples/local-model.yaml").read_text()
    policy = policy.replace("8080", port).replace("/opt/aider", str(aider.parents[1]))
    (user.work / "greet.py").write_text('print("Hello")\n')
    command = ["aider", "--model", "openai/local", "--no-git", "--yes-always", "greet.py"]
    env = {"LLAMA_API_KEY": KEY, "PATH": os.pathsep.join([str(aider.parent), SYSTEM_PATH])}
    done = user.run(*command, "--message", TASK, policy=policy, env=env, timeout=900)
    # A model this small answers, but seldom in the form that Aider takes as an edit.
    assert done.returncode == 0 and re.search(r"Tokens: \S+ sent, [1-9]\d* received", done.stdout)
    calls = [event for event in user.events() if "tokens" in event]
    assert calls and all(e["tokens"] > 100 and "estimated" not in e for e in calls)
    assert user.violations() == []
