"""The OpenAI-compatible server. Its routes and `kvcomm serve` are public, and its modules are not."""
