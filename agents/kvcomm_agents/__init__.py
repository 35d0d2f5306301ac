"""The harness: agents, teams, benchmarks and the `kvcomm` command. Only the command and its files are public."""
