"""The errors that the package makes public."""

from graphcore.errors import InputError, RunError, UnreplayableBranchError

__all__ = ["InputError", "RunError", "UnreplayableBranchError"]
