#!/usr/bin/env bash
# Run a Kubernetes node and an image registry for tests, until standard input ends. It takes root.
#
#   scripts/node/start.sh EMPTY_FOLDER
#
# Prints the registry's address at once, and "ready" when the folder holds admin.kubeconfig, and a
# NAMESPACE.kubeconfig for hutch's service account in each of: enforced, late, lax, bare (see enforcer.sh).
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
export PATH=${XDG_CACHE_HOME:-$HOME/.cache}/hutch-tests/kubernetes/bin:$PATH:/usr/sbin
mkdir -p "$1/log" && cd "$1"

finish() {
  kill -KILL $(jobs -p) 2>/dev/null || true
  wait 2>/dev/null
  # The control groups of the Pods that were still running are all that outlives the namespaces.
  for task in containerd/state/io.containerd.runtime.v2.task/k8s.io/*; do
    for _ in $(seq 50); do
      groups=$(ls -d /sys/fs/cgroup/{,*/}k8s.io/"${task##*/}" 2>/dev/null) || true
      [ -z "$groups" ] || rmdir $groups 2>/dev/null && break
      sleep 0.1
    done
  done
  rmdir /sys/fs/cgroup/{,*/}k8s.io 2>/dev/null || true
}
trap finish EXIT

port_in() {
  for _ in $(seq 600); do
    grep -oP 'listening on.*127\.0\.0\.1:\K\d+' "$1" && return
    sleep 0.1
  done
  cat "$1" >&2 && return 1
}

# The node has a network of its own. It serves the same images on the same port, and its API on a Unix socket.
echo "{version: 0.1, storage: {filesystem: {rootdirectory: $PWD/images}}, http: {addr: '127.0.0.1:0'}}" >registry.yaml
touch log/registry log/door
docker-registry serve registry.yaml &>log/registry &
socat -d -d TCP-LISTEN:0,bind=127.0.0.1,fork,nodelay,backlog=128 UNIX-CONNECT:api.sock &>log/door &
registry=127.0.0.1:$(port_in log/registry)
api=127.0.0.1:$(port_in log/door)
echo "$registry"

unshare --net --mount --pid --fork --kill-child --mount-proc "$here/inside.sh" "$registry" "$api" &
exec >&-
cat >/dev/null
