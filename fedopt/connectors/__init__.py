"""Connectors, which present every input as a `Source` of Arrow batches."""

from fedopt.connectors.batch_utils import SAMPLE_ROWS
from fedopt.connectors.registry import open_source
from fedopt.connectors.source import Sample, Source

__all__ = ["SAMPLE_ROWS", "Sample", "Source", "open_source"]
