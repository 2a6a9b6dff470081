import http.client
import signal
import socket
import sys
import threading
from urllib.parse import urlsplit

import pytest

from attngrad.cli import lab, main
from tests.lab.driver import running_lab


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as other:
        yield other.getsockname()[1]


@pytest.fixture
def servers(monkeypatch):
    """The servers that the command makes, which return at once instead of serving."""
    made, listen = [], lab.listen

    def listen_only(port):
        made.append(listen(port))
        made[-1].run = made[-1].task_dispatcher.shutdown
        return made[-1]

    monkeypatch.setattr(lab, "listen", listen_only)
    yield made
    for server in made:
        server.close()


@pytest.mark.skipif(signal.getsignal(signal.SIGINT) == signal.SIG_IGN, reason="children here ignore Ctrl+C")
def test_it_serves_until_it_is_interrupted():
    with running_lab("--port", "0", "--no-browser") as (process, address):
        connection = http.client.HTTPConnection(urlsplit(address).netloc)
        connection.request("GET", "/head")
        assert "One head, backward" in connection.getresponse().read().decode()
        connection.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0


def test_it_opens_a_browser_on_loopback_at_a_free_port(servers, taken_port, monkeypatch, capsys):
    opened, done = [], threading.Event()
    monkeypatch.setattr(lab, "USUAL_PORT", taken_port)
    monkeypatch.setattr(lab.webbrowser, "open", lambda address: (opened.append(address), done.set()))
    assert main(["lab"]) == 0
    host, port = servers[0].socket.getsockname()
    assert done.wait(20)
    assert (host, opened) == ("127.0.0.1", [f"http://127.0.0.1:{port}/"])
    assert opened[0] in capsys.readouterr().out


def test_a_port_that_cannot_be_used_is_named(taken_port, capsys):
    for port, cause in (taken_port, "in use"), (70000, "1 to 65535"):
        assert main(["lab", "--port", str(port)]) == 2
        message = capsys.readouterr().err
        assert str(port) in message
        assert cause in message


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flask", None)
    assert main(["lab"]) == 2
    assert "pip install" in capsys.readouterr().err
