"""Serving the lab, on loopback only."""

import logging
import mimetypes
import socket
from typing import Any

from attngrad.extras import require

HOST = "127.0.0.1"


def listen(port: int) -> Any:
    """A waitress server that accepts connections and answers them once it is `run()`. Port 0 takes any free one."""
    require("flask", "The lab")
    waitress = require("waitress", "The lab")
    from attngrad.lab.app import create_app

    if not 0 <= port <= 65535:
        raise ValueError(f"the port is {port}; expected a number from 1 to 65535, or 0 for any free one")
    # Windows's registry may call scripts plain text, which browsers refuse to run as modules.
    mimetypes.add_type("text/javascript", ".js")
    # A page's files are asked for all at once, and waitress would warn of each that waits for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    app = create_app()
    return waitress.create_server(app, sockets=[socket.create_server((HOST, port))])


def address(server: Any) -> str:
    return f"http://{HOST}:{server.effective_port}/"
