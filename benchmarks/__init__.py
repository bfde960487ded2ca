"""Benchmarks, and the servers and traces that they and the tests run on. See docs/performance.md."""
