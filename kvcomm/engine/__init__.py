"""The engine: its memory, its requests, its worker, and the life of a call."""
