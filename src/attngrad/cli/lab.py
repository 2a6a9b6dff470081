"""`attngrad lab`: serve the lab on this machine and open it in a browser."""

import argparse
import os
import threading
import webbrowser
from typing import Any

from attngrad.cli.status import FINE
from attngrad.lab.server import address, listen

USUAL_PORT = 8642


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, metavar="N", help=f"the port on 127.0.0.1 (default: {USUAL_PORT}, or any free one if taken)"
    )
    parser.add_argument("--no-browser", action="store_true", help="print the address without opening it")


def run(arguments: argparse.Namespace) -> int:
    server = _listen(arguments.port)
    print(f"The lab is at {address(server)} (Ctrl+C stops it)", flush=True)
    if not arguments.no_browser:
        # In a thread, because a browser that runs in the terminal does not return until it is closed.
        threading.Thread(target=webbrowser.open, args=[address(server)], daemon=True).start()
    server.run()  # returns on Ctrl+C
    return FINE


def _listen(port: int | None) -> Any:
    try:
        return listen(USUAL_PORT if port is None else port)
    except OSError as error:
        if port is None:
            return listen(0)
        raise OSError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; try another --port") from error
