"""What the engine and the bridge are told about a sandbox. No key is in either."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hutch.drivers import Blueprint, Limits
from hutch.gateway import network
from hutch.images import marks
from hutch.ledger.rows import Json
from hutch.spec import quantities
from hutch.spec.access import Access
from hutch.spec.model import AgentSpec
from hutch_bridge import layout


def blueprint(sandbox: str, ledger: str, spec: AgentSpec, facts: Json) -> Blueprint:
    labels = {marks.KIND: "sandbox", marks.SANDBOX: sandbox, marks.NAME: spec.name, marks.LEDGER: ledger}
    limits = Limits(
        quantities.cpus(facts["cpu"]) if facts["cpu"] else None,
        quantities.memory_bytes(facts["memory"]),
        quantities.gpus(spec.resources.gpu or "0"),
    )
    return Blueprint(
        facts["container"],
        facts["image"],
        layout.command("server"),
        {**spec.metadata, **labels},
        limits,
        "default" if spec.network == "unrestricted" else "none",
        spec.runtime,
    )


def for_visit(spec: AgentSpec, env: Mapping[str, str], facts: Json) -> Json:
    """Enough to run commands."""
    return {
        "workdir": spec.workdir,
        "user": facts["user"],
        "env": env,
        "network": network.bridge_config(spec),
    }


def for_owner(spec: AgentSpec, access: Access, facts: Json) -> Json:
    """Enough to run the CLI. A change to anything but `model` restarts it, between turns."""
    model = current_model(spec, access, facts)
    providers: dict[str, Any] = {}
    for name, route in access.routes.items():
        providers[name] = {"url": f"{layout.HOST_URL}/model/{name}", "api": next(iter(route.bases))}
        providers[name] |= {"apis": list(route.bases), "bearer": route.bearer, "oauth": route.oauth}
        if not route.catalogued:
            chosen = [model["id"]] if model["provider"] == name else []
            providers[name]["models"] = list(dict.fromkeys([spec.model, *facts.get("models", []), *chosen]))
    return {**for_visit(spec, access.env, facts), "cli": spec.cli, "model": model, "providers": providers}


def current_model(spec: AgentSpec, access: Access, facts: Json) -> Json:
    """The spec's model settings, under those that have been changed since."""
    return {
        "provider": access.provider,
        "id": spec.model,
        "thinking": spec.thinking,
        "auto_compaction": spec.auto_compaction,
        "context_window": spec.context_window,
        **facts.get("model", {}),
    }
