"""Read a series' labels: which exporter it came from, which host that is, and whose work is on the GPU."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gputop.collectors.prometheus.exposition import SIMULATED
from gputop.commandline import inference_server
from gputop.privacy.redact import printable
from gputop.samples import Process

Labels = Mapping[str, str]
MAX_LABEL_CHARS = 256
HOST_LABELS = ("Hostname", "hostname", "node", "kubernetes_node", "nodename")
WORKLOAD_LABELS = ("pod", "namespace", "container")
OLD_WORKLOAD_LABELS = ("pod_name", "pod_namespace", "container_name")
# Where the exporter's own pod has taken the plain labels, Prometheus renames the workload's to these.
_EXPORTED_WORKLOAD_LABELS = ("exported_pod", "exported_namespace", "exported_container")
_EXPORTER_NAME = re.compile(r"dcgm.?exporter|gpu-metrics-exporter|^gputop")
_TARGET_LABEL = re.compile(r"job|instance|cluster|prometheus|.*replica")
_USELESS_HOST_NAME = re.compile("|localhost|[0-9a-f]{12}")  # the last is a container's id, which a restart may change
_PORT = re.compile(r":\d+$")
# Pods with one value of such a label are one job: Kubeflow, JobSet, LeaderWorkerSet, Volcano and Ray.
_GROUP_LABEL = re.compile(
    r"(?:label_)?(?:training_kubeflow_org_job_name|jobset_sigs_k8s_io_jobset_name"
    r"|leaderworkerset_sigs_k8s_io_group_key|volcano_sh_job_name|ray_io_cluster)"
)
# Kubeflow names its pods and their containers so. A StatefulSet of workers has the first, but not the second.
_KUBEFLOW_POD = re.compile(r"(?P<job>.+)-(?:master|chief|worker)-\d+")
_KUBEFLOW_CONTAINERS = ("pytorch", "tensorflow", "jax", "paddle", "xgboost")


class Target(NamedTuple):
    """One exporter, as one Prometheus server scrapes it."""

    host: str
    instance: str
    simulated: str  # the value of that label, which is empty for real GPUs
    scraper: tuple[str, ...]  # the values of the labels that tell scrape jobs and Prometheus replicas apart


class Workload(NamedTuple):
    """A pod or a Slurm job that the labels place on a GPU. Its fields are those of a Process."""

    name: str
    group: str | None = None
    container: str | None = None
    slurm_job: str | None = None
    traits: str | None = None
    user: str | None = None  # a pod's namespace stands in, written as kubectl writes it

    def as_process(self, workload_id: int) -> Process:
        """Return the workload as a Process. Its pid is the negative of its id, since the real pid is unknown."""
        return Process(-workload_id, self.name, **self._asdict())


def label_text(value: str) -> str:
    """Return a label's value cut short and made printable."""
    return printable(value[:MAX_LABEL_CHARS])


def target_of(labels: Labels) -> Target:
    """Return the Prometheus target that a series came from: one exporter, as one server or replica scrapes it."""
    scraper = tuple(sorted(value for name, value in labels.items() if _TARGET_LABEL.fullmatch(name)))
    return Target(host_of(labels), labels.get("instance", ""), labels.get(SIMULATED, ""), scraper)


def host_of(labels: Labels) -> str:
    """Return the name of a series' host.

    In Kubernetes the exporter may know only its own pod's name, so any other name in the labels is preferred to that.
    """
    names = [labels[label] for label in HOST_LABELS if not _USELESS_HOST_NAME.fullmatch(labels.get(label, ""))]
    node_names = [name for name in names if not _EXPORTER_NAME.search(name)]
    address = _PORT.sub("", labels.get("instance", ""))
    best_first = [*node_names, *names, address or "unnamed"]
    return label_text(best_first[0])


def workload_of(labels: Labels) -> Workload | None:
    """Return the Slurm job or the pod that a series' labels name, or None. The exporter's own pod does not count."""
    if job := label_text(labels.get("hpc_job", "")):
        return Workload(name=f"slurm-{job}", group=f"slurm:{job}", slurm_job=job)
    for label_names in (_EXPORTED_WORKLOAD_LABELS, OLD_WORKLOAD_LABELS, WORKLOAD_LABELS):
        pod, namespace, container = (label_text(labels.get(name, "")) for name in label_names)
        if pod and not _is_exporter(pod, container):
            return _pod_workload(labels, pod, namespace or label_text(labels.get("namespace", "")), container)
    return None


def _is_exporter(pod: str, container: str) -> bool:
    """Return whether these are the names of the metrics exporter's own pod or container."""
    return bool(_EXPORTER_NAME.search(pod) or _EXPORTER_NAME.search(container)) or container == "exporter"


def _pod_workload(labels: Labels, pod: str, namespace: str, container: str) -> Workload:
    """Return the record of a pod that uses a GPU. The namespace and the container are empty if they are unknown."""
    prefix = f"{namespace}/" if namespace else ""
    group = _pod_group(labels, pod, container)
    return Workload(
        name=prefix + pod,
        group=prefix + group if group else None,
        container=container or None,
        traits=_inference_engine_in(f"{pod}-{container}"),
        user=f"ns/{namespace}" if namespace else None,
    )


def _pod_group(labels: Labels, pod: str, container: str) -> str | None:
    """Return the name of the distributed job that a pod is part of, from its labels or else from its name."""
    for name in sorted(labels):
        if _GROUP_LABEL.fullmatch(name):
            return label_text(labels[name])
    match = _KUBEFLOW_POD.fullmatch(pod)
    return match["job"] if match and container in _KUBEFLOW_CONTAINERS else None


def _inference_engine_in(names: str) -> str | None:
    """Return the word among hyphenated names that is an inference engine, such as "vllm".

    A server is mostly named after its engine. A name with "train" in it gives None, as a trainer may only use one.
    """
    if "train" in names:
        return None
    return next(filter(inference_server, names.split("-")), None)
