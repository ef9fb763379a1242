#!/usr/bin/env bash
# Install the programs that only the slow tests use.
set -euo pipefail

for script in "$(dirname "$0")"/slow-tests/*.sh; do "$script"; done
