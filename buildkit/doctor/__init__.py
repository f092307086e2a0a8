"""Check installed environments, on one machine or on each node of a Dask cluster."""

from buildkit.doctor.cluster import ClusterProfile, examine_cluster, probe_cluster
from buildkit.doctor.examine import examine_environment
from buildkit.doctor.report import Examination, NodeFinding

__all__ = [
    "ClusterProfile",
    "Examination",
    "NodeFinding",
    "examine_cluster",
    "examine_environment",
    "probe_cluster",
]
