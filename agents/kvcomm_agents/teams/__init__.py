"""Teams of agents: how they are described, wired and run."""
