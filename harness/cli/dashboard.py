"""`dashboard`: the Streamlit app, on loopback."""

import os
import socket
import sys
from argparse import Namespace
from importlib.resources import files

from ..core.errors import UsageError
from ..store.location import Location
from ..sweep.planning.catalog import Catalog

_ADDRESS = "127.0.0.1"
_SETTINGS = {
    "server.address": _ADDRESS,
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": "false",
    "client.toolbarMode": "viewer",
    "client.showErrorLinks": "false",
    "theme.light.primaryColor": "#0072B2",
    "theme.dark.primaryColor": "#2B8CC9",
}


def run(options: Namespace) -> int:
    Location.current()
    Catalog.discover(options.config_dir)
    _check_free(options.port)
    settings = {**_SETTINGS, "server.port": options.port}
    command = [sys.executable, "-m", "streamlit", "run", str(files("harness.app") / "entry.py")]
    command += [f"--{key}={value}" for key, value in settings.items()]
    if options.config_dir:
        command += ["--", str(options.config_dir.resolve())]
    os.execv(sys.executable, command)


def _check_free(port: int) -> None:
    if not 0 < port < 2**16:
        raise UsageError(f"--port must be from 1 to 65535, not {port}.")
    try:
        socket.create_server((_ADDRESS, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise UsageError(f"port {port}: {reason}. Choose another with --port.") from None
