"""Benchmarks. They time the calls that users make."""
