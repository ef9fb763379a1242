"""The host's proxy settings and extra certificate authorities, which all outbound traffic honours."""

from __future__ import annotations

import functools
import os
import ssl
from pathlib import Path
from typing import Any

from hutch.errors import UsageError

CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


def extra_certificates() -> str:
    """The certificates in the files that the environment names, as PEM. Keys beside them are left out."""
    return _certificates(tuple(os.environ.get(name, "") for name in CA_VARIABLES))


def proxy_variables() -> dict[str, str]:
    """The proxy variables that are set, each in both letter cases."""
    found = {name: os.environ.get(name) or os.environ.get(name.upper()) for name in PROXY_VARIABLES}
    return {case: value for name, value in found.items() if value for case in (name, name.upper())}


def tls_context() -> ssl.SSLContext:
    return _context(extra_certificates())


def httpx_options() -> dict[str, Any]:
    """For an httpx client. A proxy cannot reach the host's own loopback, so that goes direct."""
    direct = {f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")}
    return {"verify": tls_context(), "mounts": direct}


@functools.lru_cache(maxsize=4)
def _certificates(paths: tuple[str, ...]) -> str:
    found: dict[str, None] = {}
    for name, path in zip(CA_VARIABLES, paths, strict=True):
        try:
            text = Path(path).read_text(encoding="latin-1") if path else ""
        except OSError as error:
            raise UsageError(f"{name} names {path}, which cannot be read: {error.strerror}") from None
        for rest in text.split(ssl.PEM_HEADER)[1:]:
            found[f"{ssl.PEM_HEADER}{rest.partition(ssl.PEM_FOOTER)[0]}{ssl.PEM_FOOTER}\n"] = None
    return "".join(found)


@functools.lru_cache(maxsize=4)
def _context(certificates: str) -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where(), cadata=certificates or None)
    return context
