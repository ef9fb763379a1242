#!/usr/bin/env bash
# The tests start PostgreSQL servers of their own.
set -euo pipefail

compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || "$(dirname "$0")/../debian-packages.sh" postgresql
