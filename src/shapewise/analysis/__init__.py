"""The object that users hold."""

from shapewise.analysis.core import Analysis, analyze
from shapewise.analysis.records import Conflict, Gap, NodeInfo, Requirement, Unknown

__all__ = ["Analysis", "Conflict", "Gap", "NodeInfo", "Requirement", "Unknown", "analyze"]
