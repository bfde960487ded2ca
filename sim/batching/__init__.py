"""A cluster of replicas with continuous batching, chunked prefill and a prefix cache."""
