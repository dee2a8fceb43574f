"""What a series' labels say: which exporter it came from, which host that is, and whose work is on the GPU."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gputop.collectors.prometheus.exposition import SIMULATED
from gputop.commandline import inference_server
from gputop.privacy.redact import printable
from gputop.samples import Process

Labels = Mapping[str, str]
Target = tuple[str, ...]  # one exporter as one Prometheus scrapes it; its host, `instance` and `simulated` come first
MOST_CHARS = 256
HOST_LABELS = ("Hostname", "hostname", "node", "kubernetes_node", "nodename")
WORKLOAD_LABELS = ("pod", "namespace", "container")
_EXPORTER = re.compile(r"dcgm.?exporter|gpu-metrics-exporter|^gputop")
_OF_TARGET = re.compile(r"job|instance|cluster|prometheus|.*replica")
_NO_NAME = re.compile("|localhost|[0-9a-f]{12}")  # the last is a container's id, which a restart may change
_PORT = re.compile(r":\d+$")
# Pods with one value of such a label are one job: Kubeflow, JobSet, LeaderWorkerSet, Volcano and Ray.
_OF_GROUP = re.compile(
    r"(?:label_)?(?:training_kubeflow_org_job_name|jobset_sigs_k8s_io_jobset_name"
    r"|leaderworkerset_sigs_k8s_io_group_key|volcano_sh_job_name|ray_io_cluster)"
)
# Kubeflow names its pods and their containers so. A StatefulSet of workers has the first, but not the second.
_RANK_POD = re.compile(r"(.+)-(?:master|chief|worker)-\d+")
_RANK_CONTAINERS = ("pytorch", "tensorflow", "jax", "paddle", "xgboost")


class Workload(NamedTuple):
    name: str
    group: str | None = None
    container: str | None = None
    slurm_job: str | None = None
    traits: str | None = None
    user: str | None = None  # a pod's namespace stands in, written as kubectl writes it

    def as_process(self, key: int) -> Process:
        return Process(-key, self.name, **self._asdict())


def text_of(value: str) -> str:
    return printable(value[:MOST_CHARS])


def target_of(labels: Labels) -> Target:
    return (
        host_of(labels),
        labels.get("instance", ""),
        labels.get(SIMULATED, ""),
        *sorted(labels[name] for name in labels if _OF_TARGET.fullmatch(name)),
    )


def host_of(labels: Labels) -> str:
    """In Kubernetes the exporter may know only its own pod's name, which any other label betters."""
    names = [labels[label] for label in HOST_LABELS if not _NO_NAME.fullmatch(labels.get(label, ""))]
    nodes = [name for name in names if not _EXPORTER.search(name)]
    return text_of(next(iter(nodes or names), None) or _PORT.sub("", labels.get("instance", "")) or "unnamed")


def workload_of(labels: Labels) -> Workload | None:
    """Where the exporter's own pod has taken the plain labels, Prometheus renames the workload's to exported_."""
    if job := text_of(labels.get("hpc_job", "")):
        return Workload(f"slurm-{job}", f"slurm:{job}", slurm_job=job)
    for names in (
        ("exported_" + name for name in WORKLOAD_LABELS),
        ("pod_name", "pod_namespace", "container_name"),
        WORKLOAD_LABELS,
    ):
        pod, namespace, container = (text_of(labels.get(name, "")) for name in names)
        if pod:
            namespace = namespace or text_of(labels.get("namespace", ""))
            if _EXPORTER.search(pod) or _EXPORTER.search(container) or container == "exporter":
                continue
            ranked = _RANK_POD.fullmatch(pod) if container in _RANK_CONTAINERS else None
            group = next(
                (text_of(labels[name]) for name in sorted(labels) if _OF_GROUP.fullmatch(name)), ranked and ranked[1]
            )
            prefix = f"{namespace}/" * bool(namespace)
            found = Workload(prefix + pod, prefix + group if group else None, container or None)
            return found._replace(traits=_engine_in(f"{pod}-{container}"), user=f"ns/{namespace}" if prefix else None)
    return None


def _engine_in(names: str) -> str | None:
    """A server's pod or container is mostly named after its engine. A trainer may only be using one."""
    return None if "train" in names else next(filter(inference_server, names.split("-")), None)
