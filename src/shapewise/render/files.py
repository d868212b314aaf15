"""The files that hold a model."""

from __future__ import annotations

from pathlib import Path

from shapewise.graph.source import Source
from shapewise.graph.tensors import all_tensors, is_external, location_of


def files_of(source: Source) -> list[Path]:
    """The model's own file, then those of its data files that are there."""
    external = (each for each in all_tensors(source.proto) if is_external(each) and not source.skipped_span(each))
    return list(filter(None, [source.path, *map(source.data_file, sorted(set(map(location_of, external))))]))
