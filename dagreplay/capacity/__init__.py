"""Sweeps over scenarios, and searches for the capacity."""

from dagreplay.support.start_up import start_up

start_up()  # A sweep's worker processes begin here, and not at a public name.
