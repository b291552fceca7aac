"""The harness recipe's examples, and the venv that `.ci/tools --long` makes for heavy harnesses."""

import re

from support.sandbox import CHECKOUT

BIN = CHECKOUT / ".venv/harnesses/bin"
QUIET = {
    "HARBOR_TELEMETRY": "off",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def recipe(heading):
    """The fenced blocks of one section, by language."""
    page = (CHECKOUT / "docs/recipes/harness.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))


def offline(user, script, *arguments, env=(), timeout=900):
    """Run a shell script that finds those harnesses, in a network that has only loopback."""
    env = {**QUIET, "PATH": f"{BIN}:{user.env['PATH']}:/usr/sbin", **dict(env)}
    argv = ["unshare", "--net", "--mount", "sh", "-ec", f"ip link set lo up\n{script}", "sh"]
    return user.host(*argv, *arguments, env=env, timeout=timeout)
