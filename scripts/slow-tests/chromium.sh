#!/usr/bin/env bash
# The browser that drives the server's page.
set -euo pipefail

command -v chromium >/dev/null || "$(dirname "$0")"/../debian-packages.sh chromium fonts-dejavu-core
