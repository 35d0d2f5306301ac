"""Teams of agents, benchmarks and the `kvcomm` command.

The names in `__all__` are public. Every module is private.
"""

from kvcomm_agents.sweeps.api import sweep
from kvcomm_agents.sweeps.results import Results

__all__ = ["Results", "sweep"]
