"""Commands and files in a sandbox, apart from its agent."""

from hutch.sandbox.process import ExecResult, Output, Process
from hutch.sandbox.sandbox import Sandbox

__all__ = ["ExecResult", "Output", "Process", "Sandbox"]
