"""A model at given sizes: its shapes, figures and findings."""

from shapewise.analysis.model import SizedModel, model_of
from shapewise.analysis.records import Conflict, Gap, NodeInfo, Requirement, Unknown
from shapewise.analysis.roles.record import Roles

__all__ = ["Conflict", "Gap", "NodeInfo", "Requirement", "Roles", "SizedModel", "Unknown", "model_of"]
