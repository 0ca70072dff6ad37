"""These rules decide whom the ASGI app answers.

With a key, it answers whoever has the key. Without one, reaching the port is not enough, because any web page can make
its visitor's browser send requests to a local server. A page that sends them directly is given away by the Origin
header. A page that first points its own domain at the server (DNS rebinding) is given away by the Host header.
"""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable
from fnmatch import fnmatchcase

from starlette.requests import Request

from ...errors import InvalidConfig
from .replies import JsonReply

# The last two are the names by which a Docker or Podman container calls its host.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_HOST_HEADER = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?")
_HOST_PATTERN = re.compile(r"\*|(\*\.)?[\w.-]+")
_ORIGIN_PATTERN = re.compile(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+")


class Access:
    def __init__(self, api_key: str | None, hosts: Iterable[str], origins: Iterable[str]) -> None:
        if api_key is not None and (not isinstance(api_key, str) or not api_key.strip()):
            raise InvalidConfig("api_key must be a string that is not empty. Leave it out to serve without a key.")
        self._key = None if api_key is None else _digest(api_key.strip().encode())
        machine = socket.gethostname().lower()
        named = _checked("allowed_hosts", hosts, _HOST_PATTERN, '"llm.example.com" or "*.example.com", with no port')
        self._hosts = [*_LOCAL_NAMES, machine, f"{machine}.local", *named]
        origins = _checked("allowed_origins", origins, _ORIGIN_PATTERN, '"http://localhost:3000", with no path')
        self.origins = [re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin) for origin in origins]

    def refusal(self, request: Request) -> JsonReply | None:
        if self._key is not None:
            return _key_refusal(request, self._key)
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if host and not self._is_own(host, request):  # only a client of HTTP/1.0 leaves it out
            name = re.sub(r":\d*$", "", host[:300])
            return _forbidden("host", name, "answers only to its own host names")
        # The scheme is not compared, since a proxy may have taken off TLS.
        default_port = ":443" if origin and origin.startswith("https:") else ":80"
        own = {host, host.removesuffix(default_port)} if host else set()
        if origin is not None and origin.partition("://")[2] not in own and not {origin, "*"} & {*self.origins}:
            return _forbidden("origin", origin[:300], "doesn't answer web pages from other origins")
        return None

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


def _forbidden(kind: str, value: str, rule: str) -> JsonReply:
    message = (
        f"Without an API key, this server {rule}, and this request has the {kind} {value!r}. If that {kind} is yours, "
        f"name it with --allowed-{kind} for `headrace serve`, or in allowed_{kind}s for asgi_app. Or set an API key."
    )
    return JsonReply.refusal(403, message, f"{kind}_not_allowed")


def _digest(key: bytes) -> bytes:
    """Keys are compared by digest, so that the time taken reveals nothing, not even the key's length."""
    return hashlib.sha256(key).digest()


def _key_refusal(request: Request, key: bytes) -> JsonReply | None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if hmac.compare_digest(_digest(given.strip().encode("latin-1")), key) and scheme.lower() == "bearer":
        return None
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return JsonReply.refusal(401, message, "invalid_api_key")
