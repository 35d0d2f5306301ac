"""The subcommands of `kvcomm`, one to a file."""
