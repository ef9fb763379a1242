"""Makes the programs in a sandbox trust the host's extra certificate authorities."""

from hutch_bridge import layout

VARIABLES = dict.fromkeys(
    (
        "SSL_CERT_FILE",
        "REQUESTS_CA_BUNDLE",
        "CURL_CA_BUNDLE",
        "GIT_SSL_CAINFO",
        "PIP_CERT",
        "NODE_EXTRA_CA_CERTS",
        "CARGO_HTTP_CAINFO",
    ),
    layout.CA_BUNDLE,
)

# Reads the extra certificates from EXTRA. It is shell, as a build runs it before there is any Python.
EXTRA = f"{layout.ROOT}/extra-ca.pem"
INSTALL = f"""
cat /etc/ssl/certs/ca-certificates.crt {EXTRA} >{layout.CA_BUNDLE} 2>/dev/null
if [ -d /etc/apt/apt.conf.d ]; then
  echo 'Acquire::https::CaInfo "{layout.CA_BUNDLE}";' >/etc/apt/apt.conf.d/90hutch-ca
fi
"""
