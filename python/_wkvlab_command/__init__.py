"""Starts the `wkvlab` command. It lies outside the package, to take Ctrl-C while that loads."""

import os
import signal


def main() -> int:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    from wkvlab.cli import program

    return program()
