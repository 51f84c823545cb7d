"""HTTP calls to one server. A failure is an UnavailableError if a retry may help, and otherwise a ServerError."""

import asyncio
import ipaddress
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import httpx

from rollwise.errors import InputError, RunError

Result = TypeVar("Result")
KEY_VARIABLE = "VLLM_API_KEY"  # the server reads the same variable
MAX_REPLY_BYTES = 16 * 2**20  # a reply of 4,096 tokens with their log-probs takes about 1 MiB
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class ServerError(RunError):
    """The server cannot do what the run needs. `status` is the HTTP status, if there was a reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class UnavailableError(ServerError):
    """A failure that may be temporary."""


class Connection:
    def __init__(self, url: str, timeout_s: float, key: str | None = None) -> None:
        self.url, self.timeout_s = url.rstrip("/").removesuffix("/v1"), timeout_s
        self._direct = _is_local(httpx.URL(self.url).host)
        self._tls = httpx.create_ssl_context()
        self._headers = {"Connection": "close", "Accept-Encoding": "identity"}
        if key := key or os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):  # httpx would quote it in its error
                raise InputError(f"{KEY_VARIABLE} holds characters that cannot be sent. Set it to the server's key.")
            self._headers["Authorization"] = f"Bearer {key}"

    async def call(self, method: str, path: str, body: object = None) -> bytes:
        """Returns the body of a successful reply. The whole call takes at most `timeout_s`."""
        where = f"The vLLM server at {self.url}"
        try:
            # One client per call: httpx's connection pool takes time quadratic in the number of pending requests.
            async with (
                asyncio.timeout(self.timeout_s),
                httpx.AsyncClient(verify=self._tls, trust_env=not self._direct, timeout=None) as client,
                client.stream(method, self.url + path, json=body, headers=self._headers) as response,
            ):
                content = bytearray()
                async for received in response.aiter_bytes():
                    content += received
                    if len(content) > MAX_REPLY_BYTES:
                        raise ServerError(f"{where} answered {path} with more than {MAX_REPLY_BYTES >> 20} MiB.")
        except TimeoutError:
            raise UnavailableError(
                f"{where} did not answer {path} within {self.timeout_s:g} s (sampling.timeout_s)."
            ) from None
        except httpx.HTTPError as error:
            raise UnavailableError(f"{where} cannot be reached: {_brief(str(error) or repr(error))}") from None
        except (ImportError, httpx.InvalidURL) as error:  # such as a SOCKS proxy that the environment names
            raise ServerError(f"{where} cannot be reached: {_brief(str(error))}") from None
        if response.is_success:
            return bytes(content)
        status = response.status_code
        if status == 401:
            raise ServerError(f"{where} wants a key. Set {KEY_VARIABLE} to its --api-key.", status)
        kind = UnavailableError if status >= 500 or status in (408, 429) else ServerError
        raise kind(f"{where} answered {path} with {status}: {_brief(_error_message(bytes(content)))}", status)

    async def read(self, method: str, path: str, parse: Callable[[Any], Result], body: object = None) -> Result:
        content = await self.call(method, path, body)
        try:
            return parse(json.loads(content))
        except _MALFORMED:
            raise ServerError(
                f"The server at {self.url} did not answer {path} as vLLM does: {_brief(_error_message(content))}"
            ) from None


def _is_local(host: str) -> bool:
    """Loopback addresses bypass any proxy, which would resolve them to its own machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _error_message(content: bytes) -> str:
    try:
        return str(json.loads(content)["error"]["message"])
    except _MALFORMED:
        return content.decode(errors="replace")


def _brief(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text[:400])
    return (" ".join(printable.split()).rstrip(".") or "nothing") + "."
