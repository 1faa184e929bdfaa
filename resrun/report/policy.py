"""A page's own style and script, and a policy under which nothing else is run or fetched."""

import base64
import hashlib
from collections.abc import Iterable
from importlib.resources import files


def assets(package: str, scripts: Iterable[str], allowed: str) -> dict[str, str]:
    """A page's style, script and Content-Security-Policy, from `static`. `allowed` adds directives to the policy."""
    folder = files(package) / "static"
    style = (folder / "page.css").read_text("utf-8")
    script = "\n".join((folder / name).read_text("utf-8") for name in scripts)
    style_hash, script_hash = (in_base64(hashlib.sha256(source.encode()).digest()) for source in (style, script))
    policy = (
        f"default-src 'none'; {allowed}; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "base-uri 'none'; form-action 'none'"
    )
    return {"style": style, "script": script, "policy": policy}


def in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
