"""The `learned` policy, kvcomm's own method."""
