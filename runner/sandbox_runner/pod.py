"""`python -m sandbox_runner.pod ROLE`: what each container of a Kubernetes Job runs."""

import sys
from importlib import import_module

from sandbox_gateway.link.wire import LinkError
from sandbox_policy.errors import PolicyError, printable
from sandbox_runner.errors import SandboxError

# Manifests that users have stored name the roles.
_ROLES = {"agent": "boot", "relay": "sidecar", "seed": "seed"}

try:
    status = import_module(f"sandbox_runner.runtimes.pod.{_ROLES[sys.argv[1]]}").main(*sys.argv[2:])
except (SandboxError, PolicyError, LinkError, OSError, EOFError) as error:
    lines = f"sandbox-run: {str(error) or 'the other container hung up'}".splitlines()
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    status = 125
sys.exit(status)
