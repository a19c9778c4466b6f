"""Serves an application on loopback, and prints its URL once it listens."""

import socket
from collections.abc import Callable
from typing import Any


def _listen() -> socket.socket:
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    return listener


def serve_asgi(app: Any) -> None:
    import uvicorn

    config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([_listen()])


def serve_wsgi(load: Callable[[], Any], worker: str = "gthread") -> None:
    """The worker loads the application, as with gunicorn's command."""
    from gunicorn.app.base import BaseApplication  # type: ignore[import-untyped]

    settings = {
        "bind": f"fd://{_listen().detach()}",
        "worker_class": worker,
        "threads": 16,
        "graceful_timeout": 0,
        "loglevel": "error",
        "control_socket_disable": True,
    }

    class Server(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in settings.items():
                self.cfg.set(name, value)

        def load(self) -> Any:
            return load()

    Server().run()
