import sys

from sandbox_tools.cli import main

sys.exit(main())
