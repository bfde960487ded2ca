"""The SimPy driver and the server models."""
