"""A model at given sizes: its shapes, figures and findings."""

from shapewise.analysis.model import SizedModel, model_of
from shapewise.analysis.records import Conflict, Gap, NodeInfo, Requirement, Unknown

__all__ = ["Conflict", "Gap", "NodeInfo", "Requirement", "SizedModel", "Unknown", "model_of"]
