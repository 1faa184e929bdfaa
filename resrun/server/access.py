"""Who may call the server: the holder of its key, or with no key, any client but another site's web page."""

import hmac
import ipaddress
import os
import re
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request

from resrun.errors import UsageError
from resrun.jobs.requests import Serve

KEY_VARIABLE = "RESRUN_API_KEY"
HEALTH_PATHS = "/health", "/v2/health/live", "/v2/health/ready"  # open to all: a probe has no key, and any Host
_PRIVATE_DOMAINS = ".internal", ".local", ".svc"  # not in the public DNS, so no web site can own a name in them
_DEFAULT_PORTS = {"http": 80, "https": 443}
_AUTHORITY = r"(?P<name>[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"


@dataclass(frozen=True)
class Access:
    key: str | None
    origins: tuple[str, ...]  # of the other pages that may call it, as a browser writes them
    names: frozenset[str]  # that Host may have, beside an IP address
    allows_private_names: bool

    @classmethod
    def of(cls, request: Serve) -> "Access":
        key, allowed = _key(), dict(map(_origin_and_name, request.allow_origin or ()))
        if key and request.no_key:
            raise UsageError(f"{KEY_VARIABLE} is set, and --no-key is given. Unset the one, or leave out the other")
        return cls(key, tuple(allowed), frozenset({request.host.lower(), *allowed.values()}), request.no_key)

    def check(self, request: Request) -> None:
        if (path := request.scope["path"]) in HEALTH_PATHS:
            return
        if not self.key:
            self._check_site(request.headers.get("host", "").lower(), request.headers.get("origin"))
        elif path != "/":  # the page asks for the key
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), self.key.encode())):
                advice = "this server needs its key, in the header Authorization: Bearer KEY"
                raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _check_site(self, host: str, origin: str | None) -> None:
        """Refuse requests from other web sites: a foreign Origin, or a foreign Host, as DNS rebinding gives."""
        if host and not self._is_own(host):
            raise HTTPException(
                403,
                f"this server has no key, and does not answer to the name {host}. If that name is yours, "
                f"start the server with --allow-origin {origin or f'http://{host}'}, or with {KEY_VARIABLE} set",
            )
        if origin is not None and origin not in (f"http://{host}", f"https://{host}", *self.origins):
            remedy = "serve it over HTTP, not from a file or a sandbox, and give its URL to --allow-origin"
            remedy = remedy if origin == "null" else f"start the server with --allow-origin {origin}"
            raise HTTPException(403, f"a page from {origin} may not call this server. If that page is yours, {remedy}")

    def _is_own(self, host: str) -> bool:
        """Whether the Host header names this server. The port is ignored, since a container or a tunnel may map it."""
        if not (found := re.fullmatch(_AUTHORITY, host)):
            return False
        name = found["name"]
        if name in self.names or f".{name}".endswith(".localhost") or re.fullmatch(r"[0-9.]+|\[.+\]", name):
            return True
        return self.allows_private_names and ("." not in name or name.endswith(_PRIVATE_DOMAINS))


def require_key_for(address: str, request: Serve, access: Access) -> None:
    if not (access.key or request.no_key or ipaddress.ip_address(address).is_loopback):
        raise UsageError(
            f"anyone who can reach {address} could use this model. Set {KEY_VARIABLE} to require a key. "
            "If a container's network, a firewall or a proxy already limits who can reach it, give --no-key"
        )


def _origin_and_name(url: str) -> tuple[str, str]:
    """(origin, host name) of a URL. As in a browser, the origin is lower case, with no path or default port."""
    found = re.fullmatch(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_AUTHORITY}([/?#].*)?", url.lower())
    if not found:
        raise UsageError(f"--allow-origin takes one site's URL in ASCII, such as http://localhost:3000; not {url!r}")
    scheme, name, port = found.group("scheme", "name", "port")
    is_default = port is None or int(port) == _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{name}" + ("" if is_default else f":{int(port)}"), name


def _key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and not re.fullmatch(r"[!-~][ -~]*", key := key.strip()):
        raise UsageError(f"{KEY_VARIABLE} must be plain ASCII text, and not empty. Unset it to serve with no key")
    return key
