import sys
from importlib import import_module

from sandbox_gateway.wire import LinkError
from sandbox_policy.errors import PolicyError, printable
from sandbox_runner.errors import SandboxError

try:
    status = import_module(f"sandbox_runner.pod.{sys.argv[1]}").main(*sys.argv[2:])
except (SandboxError, PolicyError, LinkError, OSError, EOFError) as error:
    lines = f"sandbox-run: {str(error) or 'the other container hung up'}".splitlines()
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    status = 125
sys.exit(status)
