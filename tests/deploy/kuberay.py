"""The pods that KubeRay 1.7 makes from the manifests' templates, as its source describes them."""

import copy

from tests.deploy.manifests import cluster, spec

CLUSTER_NAMES = {"RayJob": "job", "RayService": "service"}
JOB_ID = "the-job"


def head_service(kind):
    return f"{CLUSTER_NAMES[kind]}-head-svc.gptclf.svc.cluster.local"


def ray_cluster(objects, kind):
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": CLUSTER_NAMES[kind], "namespace": "gptclf"},
        "spec": cluster(objects, kind),
    }


def pod(name, template):
    template = copy.deepcopy(template)
    template["metadata"] |= {"name": name, "namespace": "gptclf"}
    return {"apiVersion": "v1", "kind": "Pod"} | template


def head(objects, kind):
    ray = cluster(objects, kind)
    name = f"{CLUSTER_NAMES[kind]}-head"
    flags = ["--head", "--no-monitor", "--dashboard-host=0.0.0.0"]
    made = _node(name, kind, ray, ray["headGroupSpec"], flags, "127.0.0.1:6379")
    (main,) = made["spec"]["containers"]
    _add_variables(main, RAY_enable_autoscaler_v2="true")

    autoscaler = {"name": "autoscaler", "image": main["image"]}
    autoscaler["command"] = _shell(*ray["autoscalerOptions"]["args"])
    autoscaler["securityContext"] = ray["autoscalerOptions"].get("securityContext")
    autoscaler["resources"] = {"limits": {"cpu": "500m", "memory": "512Mi"}}
    _add_variables(autoscaler, RAY_HEAD_POD_NAME=name, KUBERAY_CRD_VER="v1")
    _add_variables(autoscaler, RAY_CLUSTER_NAME=CLUSTER_NAMES[kind], RAY_CLUSTER_NAMESPACE="gptclf")
    _add_token(autoscaler, ray)
    made["spec"]["containers"].append(autoscaler)
    _add_empty_dir(made, "ray-logs", "/tmp/ray", {})
    return made


def worker(objects, kind, group):
    ray, address = cluster(objects, kind), f"{head_service(kind)}:6379"
    name = f"{CLUSTER_NAMES[kind]}-{group['groupName']}"
    made = _node(name, kind, ray, group, [f"--address={address}"], address)
    (main,) = group["template"]["spec"]["containers"]
    wait = {"name": "wait-gcs-ready", "image": main["image"]}
    wait |= {key: copy.deepcopy(main.get(key)) for key in ("securityContext", "volumeMounts")}
    wait["command"] = _shell(f"until ray health-check --address {address}; do sleep 5; done")
    wait["resources"] = {"limits": {"cpu": "200m", "memory": "256Mi"}}
    _add_token(wait, ray)
    made["spec"].setdefault("initContainers", []).append(wait)
    return made


def submitter(objects):
    job = spec(objects, "RayJob")
    made = pod("submitter", job["submitterPodTemplate"])
    (main,) = made["spec"]["containers"]
    address = f"--address http://{head_service('RayJob')}:8265"
    submit = f"ray job submit {address} --no-wait --submission-id {JOB_ID} -- {job['entrypoint']}"
    main["command"] = _shell(f"{submit} && ray job logs {address} --follow {JOB_ID}")
    _add_variables(main, PYTHONUNBUFFERED="1")
    _add_token(main, cluster(objects, "RayJob"))
    return made


def _node(name, kind, ray, group, flags, address):
    made = pod(name, group["template"])
    group_name = group.get("groupName", "headgroup")
    made["metadata"]["labels"] |= {
        "ray.io/cluster": CLUSTER_NAMES[kind],
        "ray.io/group": group_name,
        "ray.io/node-type": "worker" if "groupName" in group else "head",
    }
    (main,) = made["spec"]["containers"]
    limits = main["resources"]["limits"]
    options = {"num-cpus": limits["cpu"], "memory": in_bytes(limits["memory"])}
    options |= {"metrics-export-port": 8080, "dashboard-agent-listen-port": 52365}
    if "nvidia.com/gpu" in limits:
        options["num-gpus"] = limits["nvidia.com/gpu"]
    flags = flags + [
        f"--{key}={value}" for key, value in (options | group["rayStartParams"]).items()
    ]
    main["command"] = _shell(f"ulimit -n 65536; ray start --block {' '.join(flags)}")

    _add_variables(main, RAY_ADDRESS=address, RAY_PORT="6379", RAY_NODE_TYPE_NAME=group_name)
    _add_variables(main, RAY_CLUSTER_NAME=CLUSTER_NAMES[kind], RAY_CLUSTER_NAMESPACE="gptclf")
    _add_variables(main, RAY_CLOUD_INSTANCE_ID=name, RAY_USAGE_STATS_KUBERAY_IN_USE="1")
    _add_variables(main, RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE="1")
    if kind == "RayService":
        _add_variables(main, RAY_timeout_ms_task_wait_for_death_info="0")
        _add_variables(main, RAY_gcs_server_request_timeout_seconds="5", RAY_SERVE_KV_TIMEOUT_S="5")
    _add_token(main, ray)
    _add_empty_dir(made, "shared-mem", "/dev/shm", {"medium": "Memory"})
    for probe in ("livenessProbe", "readinessProbe"):
        main.setdefault(probe, {"httpGet": {"path": "/api/healthz", "port": 52365}})
    return made


def in_bytes(quantity):
    return int(quantity[:-2]) * {"Mi": 2**20, "Gi": 2**30}[quantity[-2:]]


def _shell(script):
    return ["/bin/bash", "-c", "--", script]


def _add_variables(container, **values):
    added = [{"name": name, "value": value} for name, value in values.items()]
    container["env"] = container.get("env", []) + added


def _add_token(container, ray):
    _add_variables(container, RAY_AUTH_MODE=ray["authOptions"]["mode"])
    secret = {"name": ray["authOptions"]["secretName"], "key": "auth_token"}
    container["env"].append({"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": secret}})


def _add_empty_dir(made, name, path, options):
    made["spec"]["volumes"].append({"name": name, "emptyDir": options})
    for container in made["spec"]["containers"]:
        container.setdefault("volumeMounts", []).append({"name": name, "mountPath": path})
