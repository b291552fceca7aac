"""`python -m sandbox_runner.pod ROLE`: what each container of a Kubernetes Job runs."""

import sys

from sandbox_gateway.link.wire import LinkError
from sandbox_policy.errors import PolicyError, printable
from sandbox_runner.errors import SandboxError

try:
    role, *arguments = sys.argv[1:]
    if role == "agent":  # Manifests that users have stored name the roles.
        from sandbox_runner.runtimes.pod import boot

        status = boot.main(*arguments)
    elif role == "relay":
        from sandbox_runner.run import sidecar

        status = sidecar.main(*arguments)
    elif role == "seed":
        from sandbox_runner.runtimes.pod import seed

        status = seed.main(*arguments)
    else:
        raise SandboxError(f"there is no role {role!r}", "use agent, relay or seed")
except (SandboxError, PolicyError, LinkError, OSError, EOFError) as error:
    lines = f"sandbox-run: {str(error) or 'the other container hung up'}".splitlines()
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    status = 125
sys.exit(status)
