"""Which of a namespace's policies leave a sandbox's Pod with no network."""

from pathlib import Path

import pytest
import yaml

from hutch import EngineError
from hutch.drivers.kubernetes.isolation import check_policies

DEPLOYED = yaml.safe_load_all((Path(__file__).parents[2] / "deploy/kubernetes.yaml").read_text())
SHIPPED = [each for each in DEPLOYED if each["kind"] == "NetworkPolicy"]
LABELS = {"hutch.kind": "sandbox", "hutch.network": "none"}


def policy(selector, direction="Egress", rules=({},)):
    spec = {"podSelector": selector, "policyTypes": [direction], direction.lower(): list(rules)}
    return {"metadata": {"name": "theirs"}, "spec": spec}


def where(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize("direction", ["Ingress", "Egress"])
@pytest.mark.parametrize(
    "selector",
    [
        {},
        {"matchLabels": {"hutch.kind": "sandbox"}},
        where("hutch.network", "In", "open", "none"),
        where("app", "NotIn", "web"),
        where("hutch.kind", "Exists"),
        where("app", "DoesNotExist"),
    ],
)
def test_another_policy_that_allows_the_pod_anything_is_named(selector, direction):
    with pytest.raises(EngineError, match=f"theirs would allow a sandbox {direction.lower()}"):
        check_policies([*SHIPPED, policy(selector, direction)], LABELS)


@pytest.mark.parametrize(
    "selector",
    [
        {"matchLabels": {"app": "web"}},
        where("hutch.network", "NotIn", "none"),
        where("app", "In", "web"),
        where("app", "Exists"),
        where("hutch.kind", "DoesNotExist"),
    ],
)
def test_a_policy_for_other_pods_neither_opens_nor_closes(selector):
    check_policies([*SHIPPED, policy(selector)], LABELS)
    with pytest.raises(EngineError, match="no deny-all NetworkPolicy"):
        check_policies([policy({}, "Ingress", ()), policy(selector, "Egress", ())], LABELS)
