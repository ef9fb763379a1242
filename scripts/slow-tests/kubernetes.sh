#!/usr/bin/env bash
# What scripts/node/start.sh runs: Kubernetes from conda-forge, and the rest from Debian.
set -euo pipefail

"$(dirname "$0")/../debian-packages.sh" \
  containerd containernetworking-plugins docker-registry busybox-static iproute2 iptables socat jq curl openssl
tools=${XDG_CACHE_HOME:-$HOME/.cache}/hutch-tests/kubernetes
if [ ! -e "$tools/installed" ]; then
  rm -rf "$tools"
  micromamba create -q -y -p "$tools" -c conda-forge kubernetes-{server,node,client}=1.34 etcd >&2
  touch "$tools/installed"
fi
