"""Decides which operators run on the NPU, in which regions, and in which order."""

from relay_patterns.partition.partitioner import Partition, partition_module, read_partition

__all__ = ["Partition", "partition_module", "read_partition"]
