"""A real Kubernetes node and a registry, as scripts/node/start.sh runs them."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

START = Path(__file__).parents[2] / "scripts/node/start.sh"
KUBECTL = Path(
    os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hutch-tests/kubernetes/bin/kubectl"
)


class Node:
    def __init__(self, folder, process):
        self.folder = Path(folder)
        self._said = process.stdout
        self.registry = f"{self._said.readline().strip()}/hutch"

    def wait(self):
        """The registry can be used before this."""
        assert self._said.readline() == "ready\n", "the node did not start"

    def settings(self, namespace="enforced"):
        """The variables that give hutch a service account with only the shipped rights."""
        kubeconfig = str(self.folder / f"{namespace}.kubeconfig")
        return {"HUTCH_DRIVER": "kubernetes", "HUTCH_REGISTRY": self.registry, "KUBECONFIG": kubeconfig}

    def command(self, *words, namespace="enforced"):
        """kubectl's, as the cluster's administrator."""
        own = [f"--kubeconfig={self.folder}/admin.kubeconfig", f"--cache-dir={self.folder}/cache"]
        return [KUBECTL, *own, f"--namespace={namespace}", *words]

    def kubectl(self, *words, namespace="enforced", given=None):
        command = self.command(*words, namespace=namespace)
        return subprocess.run(command, input=given, check=True, stdout=subprocess.PIPE, text=True).stdout

    def objects(self, kinds, *options, namespace="enforced"):
        return json.loads(self.kubectl("get", kinds, "--output=json", *options, namespace=namespace))["items"]


@contextlib.contextmanager
def running_node():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(prefix="node-", ignore_cleanup_errors=True) as folder,
        subprocess.Popen([START, folder], **pipes) as process,
    ):
        yield Node(folder, process)
