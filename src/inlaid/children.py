"""Starts a module of this package in a child process, with a socket to it."""

import os
import socket
import subprocess
import sys
from pathlib import Path

CLOSE_SECONDS = 10


def start_child(module: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """In a session of its own, a terminal's Ctrl-C doesn't reach it: it ends when the link closes."""
    link, theirs = socket.socketpair()
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    with theirs:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": path},
        ), link


def link_to_parent() -> socket.socket:
    return socket.socket(fileno=int(sys.argv[1]))


def wait_or_kill(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(CLOSE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
