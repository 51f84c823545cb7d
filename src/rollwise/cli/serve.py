"""`rollwise serve`."""

import ipaddress
import os
import socket
import sys
from typing import Annotated

import typer

from rollwise.cli.config import Step
from rollwise.errors import InputError
from rollwise.text import plain
from rollwise.trainer.logger import ProgressLogger, print_line

KEY_VARIABLE = "ROLLWISE_API_KEY"


def serve(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_RUN", help="A run's folder, a checkpoint, a model, an adapter or a hub name."),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Settings, such as model.dtype=bfloat16.", show_default=False),
    ] = None,
    host: Annotated[str, typer.Option(help=f"Any address but loopback needs a key in {KEY_VARIABLE}.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    step: Step = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs, until Ctrl-C."""
    api_key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} is sent in an HTTP header, so it may hold only printable ASCII characters.")

    def announce(base_url: str) -> None:
        key = f"the key in {KEY_VARIABLE}" if api_key else "any key"
        print_line(sys.stdout, plain(f"Serving {model} at {base_url} with {key}. Ctrl-C stops it."))

    with _listen(host, port, has_key=api_key is not None) as listener:
        from rollwise.trainer.serving import run_server

        run_server(model, arguments or [], step, listener, api_key, ProgressLogger().notice, announce)


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    from rollwise.rollout.endpoint.server import address_of, listen

    try:
        address = address_of(host)
        if not has_key and not ipaddress.ip_address(address).is_loopback:
            raise InputError(
                f"--host {host} lets other machines use the model. Set the environment variable {KEY_VARIABLE} to a "
                "secret that clients must send as their API key, or leave out --host."
            )
        return listen(address, port)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from None
