"""`python -m kvcomm_agents` is the `kvcomm` command."""

import sys

from kvcomm_agents.cli import main

if __name__ == "__main__":
    sys.exit(main())
