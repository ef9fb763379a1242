"""Specs: what they may say, reading them, and what they come to on this host."""

from hutch.spec.model import AgentSpec
from hutch.spec.reading import SpecSource, load_spec, validate_spec

__all__ = ["AgentSpec", "SpecSource", "load_spec", "validate_spec"]
