import sys

from sandbox_gateway.cli import main

sys.exit(main())
