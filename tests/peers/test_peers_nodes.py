"""The manual's set-up and the Kubernetes manifests, on two nodes that share only a cable."""

import re

import pytest
from support import ROOT, need
from support.peers import example, need_nodes, run_on

MANIFESTS = ROOT / "docker/kubernetes"


@pytest.fixture
def nodes():
    with need_nodes().two_nodes() as made:
        yield made


def load(name):
    return need("yaml").safe_load((MANIFESTS / name).read_text())


def test_the_manual_set_up(nodes):
    for node in nodes:
        run_on(node, "sh", "-ec", example("tensorlib serve"), ADDRESS=node.host, SECRET="s3cret")
    handle = run_on(nodes[0], "python", "-c", example("On the first machine"))
    run_on(nodes[1], "python", "-c", example("On the second machine"), handle)
    script = "import tensorlib as tl; s = tl.connect(); print(s.list(), s.stats().stored >> 26)"
    assert run_on(nodes[1], "python", "-c", script) == "['embeddings'] 2"
    handle = run_on(nodes[0], "python", "-c", example("the machine that has the table"))
    run_on(nodes[1], "python", "-c", example("with the table's handle"), handle)


@pytest.mark.parametrize("name", ["daemonset.yaml", "node-worker.yaml"])
def test_the_manifests_fit_the_published_schema(name):
    validator = need("kubernetes_validate")
    version, manifest = validator.latest_version(), load(name)
    validator.validate(manifest, version, strict=True)
    manifest["spec"]["misspelled"] = 1
    with pytest.raises(validator.ValidationError):
        validator.validate(manifest, version, strict=True)


def environment(container, pod_ip):
    """What the kubelet would give a container."""
    env = {}
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if "secretKeyRef" in source:
            value = "secret-" + source["secretKeyRef"]["key"]
        elif source:
            value = {"status.podIP": pod_ip}[source["fieldRef"]["fieldPath"]]
        else:
            value = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], variable["value"])
        env[variable["name"]] = value
    return env


def test_the_manifests_commands_and_settings_work_together(nodes):
    daemon, pod = (
        load("daemonset.yaml")["spec"]["template"]["spec"],
        load("node-worker.yaml")["spec"],
    )
    (prepare,), (service,), (worker,) = (
        daemon["initContainers"],
        daemon["containers"],
        pod["containers"],
    )
    directory = daemon["volumes"][0]["hostPath"]["path"]
    assert pod["volumes"][0]["hostPath"]["path"] == directory
    assert {each["volumeMounts"][0]["mountPath"] for each in (prepare, service, worker)} == {
        directory
    }
    for node in nodes:
        run_on(node, "mkdir", directory)
        run_on(node, *prepare["command"])
        settings = environment(service, node.host)
        assert (
            int(settings["TENSORLIB_WRITE_GROUP"]) in pod["securityContext"]["supplementalGroups"]
        )
        run_on(node, "tensorlib", "serve", "--detach", **settings)
    settings = environment(worker, None)
    first, handle = run_on(nodes[0], *worker["command"], **settings).splitlines()
    second = run_on(nodes[1], *worker["command"], **settings | {"HANDLE": handle}).splitlines()
    assert [first, handle] == second == ["the sum is 1048576.0", handle]
