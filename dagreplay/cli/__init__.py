"""The command line. Each command parses its options and calls one function of the package."""

from dagreplay.support.start_up import start_up

start_up()
