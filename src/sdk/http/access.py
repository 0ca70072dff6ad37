"""These rules decide whom the ASGI app answers.

With keys, it answers whoever has one. Without one, reaching the port is not enough, because any web page can make
its visitor's browser send requests to a local server. A page that sends them directly is given away by the Origin
header. A page that first points its own domain at the server (DNS rebinding) is given away by the Host header.
"""

import hashlib
import ipaddress
import re
import socket
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from starlette.requests import Request

from ...errors import InvalidConfig, InvalidRequest
from ...params import SamplingParams
from .exchange import Exchange
from .replies import JsonReply

# The last two are the names by which a Docker or Podman container calls its host.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_HOST_HEADER = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?")
_HOST_PATTERN = re.compile(r"\*|(\*\.)?[\w.-]+")
_ORIGIN_PATTERN = re.compile(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+")


class Access:
    def __init__(self, api_key: str | Mapping[str, str] | None, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._tenants = _tenants_by_digest(api_key)
        machine = socket.gethostname().lower()
        named = _checked("allowed_hosts", hosts, _HOST_PATTERN, '"llm.example.com" or "*.example.com", with no port')
        self._hosts = [*_LOCAL_NAMES, machine, f"{machine}.local", *named]
        origins = _checked("allowed_origins", origins, _ORIGIN_PATTERN, '"http://localhost:3000", with no path')
        self.origins = [re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin) for origin in origins]

    def refusal(self, request: Request, exchange: Exchange) -> JsonReply | None:
        """If the request has a tenant's key, this also notes that tenant in the exchange."""
        if self._tenants:
            return self._key_refusal(request, exchange)
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if host and not self._is_own(host, request):  # only a client of HTTP/1.0 leaves it out
            name = re.sub(r":\d*$", "", host[:300])
            return _forbidden(exchange, "host", name, "answers only to its own host names")
        # The scheme is not compared, since a proxy may have taken off TLS.
        default_port = ":443" if origin and origin.startswith("https:") else ":80"
        own = {host, host.removesuffix(default_port)} if host else set()
        if origin is not None and origin.partition("://")[2] not in own and not {origin, "*"} & {*self.origins}:
            return _forbidden(exchange, "origin", origin[:300], "doesn't answer web pages from other origins")
        return None

    def _key_refusal(self, request: Request, exchange: Exchange) -> JsonReply | None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        for key in (request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""):
            if (digest := _digest(key.strip().encode("latin-1"))) in self._tenants:
                exchange.tenant = self._tenants[digest]
                return None
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
        return exchange.refusal(401, message, "invalid_api_key")

    def _is_own(self, host: str, request: Request) -> bool:
        if not (parts := _HOST_HEADER.fullmatch(host)):
            return False
        name = parts["address"] or parts["name"]
        # A test client has no socket, and gives a made-up name such as "testserver" as the server's address.
        if "." not in name and name == (request.scope.get("server") or [None])[0]:
            return True
        return _is_address(name) or any(fnmatchcase(name, pattern) for pattern in self._hosts)


def _checked(option: str, values: Iterable[str], pattern: re.Pattern[str], example: str) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InvalidConfig(f"{option} must be a list of strings, not {values!r}.")
    checked = []
    for value in values:
        if not isinstance(value, str) or not pattern.fullmatch(plain := value.lower().rstrip("/.")):
            raise InvalidConfig(f'{option} has {value!r}. Give each in the form {example}, or "*" for all.')
        checked.append(plain)
    return checked


def _is_address(name: str) -> bool:
    """An IP address can't be rebound, so every address by which the server is reached is its own."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _forbidden(exchange: Exchange, kind: str, value: str, rule: str) -> JsonReply:
    message = (
        f"Without an API key, this server {rule}, and this request has the {kind} {value!r}. If that {kind} is yours, "
        f"name it with --allowed-{kind} for `headrace serve`, or in allowed_{kind}s for asgi_app. Or set an API key."
    )
    return exchange.refusal(403, message, f"{kind}_not_allowed")


def _digest(key: bytes) -> bytes:
    """Keys are compared by digest, so that the time taken reveals nothing, not even the key's length."""
    return hashlib.sha256(key).digest()


def _tenants_by_digest(api_key: str | Mapping[str, str] | None) -> dict[bytes, str | None]:
    if api_key is None:
        return {}
    keys: Mapping[Any, Any] = api_key if isinstance(api_key, Mapping) else {None: api_key}
    if not keys or not all(isinstance(key, str) and key.strip() for key in keys.values()):
        raise InvalidConfig(
            "api_key must be a string that is not empty, or a mapping of tenant names to such strings. Leave it out to "
            "serve without a key."
        )
    for name in keys if keys is api_key else ():
        try:
            SamplingParams(tenant="" if name is None else name)
        except InvalidRequest as error:
            raise InvalidConfig(f"api_key names a tenant wrongly: {error}") from None
    tenants = {_digest(key.strip().encode()): name for name, key in keys.items()}
    if len(tenants) < len(keys):
        raise InvalidConfig("api_key gives two tenants the same key.")
    return tenants
