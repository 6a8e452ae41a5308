"""The manifests and the manual agree with the service. test_container*.py runs them."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import typer.main
from support import ROOT, need, need_root, run_python, unavailable

from tensorlib._core.text import parse_size
from tensorlib_service.cli import app
from tensorlib_service.store.linux import cgroups

FLAGS = [flag for flag in typer.main.get_command(app).commands["serve"].params if flag.envvar]


def page(name):
    return (ROOT / "docs" / name).read_text()


def load(path):
    return need("yaml").safe_load((ROOT / "docker" / path).read_text())


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_sidecar_follows_the_published_schema(version):
    validator, manifest = need("kubernetes_validate"), load("kubernetes/sidecar.yaml")
    validator.validate(manifest, version, strict=True)
    manifest["spec"]["template"]["spec"]["initContainers"][0]["restartPolcy"] = "Always"
    with pytest.raises(validator.ValidationError):
        validator.validate(manifest, version, strict=True)


def merged(base, patch):
    """A strategic merge, for lists whose items have names."""
    if isinstance(base, dict) and isinstance(patch, dict):
        changes = {key: merged(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in (base | changes).items() if value is not None}
    if isinstance(base, list):
        rest = {item["name"]: item for item in base}
        return [*(merged(rest.pop(item["name"], None), item) for item in patch), *rest.values()]
    if isinstance(patch, dict):
        return merged({}, patch)
    return patch


def with_snapshots():
    pairs = ("sidecar", "snapshot-patch"), ("daemonset", "snapshot-node-patch")
    return [merged(*(load(f"kubernetes/{name}.yaml") for name in pair)) for pair in pairs]


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_manifests_with_snapshots_follow_the_published_schema(version):
    claim, deployment, daemons = load("kubernetes/snapshot-claim.yaml"), *with_snapshots()
    for manifest in (claim, deployment, daemons):
        need("kubernetes_validate").validate(manifest, version, strict=True)
    volume = deployment["spec"]["template"]["spec"]["volumes"][0]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]


def test_what_is_deployed_brings_the_names_back_after_a_reboot(serve, tmp_path):
    """Each one's own command, and the folder that it restores from, moved below `tmp_path`."""
    unit = (ROOT / "docker/systemd/tensorlib.service").read_text()
    folder = re.search("TENSORLIB_RESTORE=(.*)", unit)[1]
    assert folder.removeprefix("/var/lib/") in re.search("StateDirectory=(.*)", unit)[1].split()
    assert "\nEnvironment=TENSORLIB_RESTORE=\n" in unit  # no disk is filled unasked
    stop = re.search("ExecStop=(.*)", unit)[1].replace("/usr/local/lib/tensorlib/bin/", "")
    commands = {shlex.join(["sh", "-c", stop]): folder}
    for manifest in with_snapshots():
        pod = manifest["spec"]["template"]["spec"]
        named = {each["name"]: each for each in (*pod["initContainers"], *pod["containers"])}
        owner, service = named["own-volume"], named["tensorlib"]
        (folder,) = (v["value"] for v in service["env"] if v["name"] == "TENSORLIB_RESTORE")
        mount = {"name": "snapshot", "mountPath": os.path.dirname(folder)}
        assert mount in service["volumeMounts"] and mount in owner["volumeMounts"]
        assert mount["mountPath"] in owner["command"]
        commands[shlex.join(service["lifecycle"]["preStop"]["exec"]["command"])] = folder

    service = serve()
    for command, folder in commands.items():
        service.connect().put("command", [command])
        env = os.environ | {"TENSORLIB_RESTORE": f"{tmp_path}{folder}"}
        more = {"PATH": f"{sys.prefix}/bin:{os.defpath}", "TENSORLIB_STORE": service.path}
        script = command.replace(folder, env["TENSORLIB_RESTORE"])
        subprocess.run(script, shell=True, env=env | more | {"MAINPID": "1"}, check=True)
        service = serve(env=env)
        assert service.connect().get("command").tolist() == [command]


def test_the_sidecar_s_limits_match_its_capacity(monkeypatch, shm_path):
    pod = load("kubernetes/sidecar.yaml")["spec"]["template"]["spec"]
    (sidecar,) = pod["initContainers"]
    variables = {variable["name"]: variable for variable in sidecar["env"]}
    capacity = parse_size(variables["TENSORLIB_CAPACITY"]["value"])
    limit = parse_size(sidecar["resources"]["limits"]["memory"] + "B")
    (volume,) = (v["emptyDir"] for v in pod["volumes"] if v["name"] == "tensors")
    assert volume["medium"] == "Memory"
    assert capacity < parse_size(volume["sizeLimit"] + "B") < limit
    monkeypatch.setattr(cgroups, "cgroup_limit", lambda proc: limit)
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 30)  # a node with memory to spare
    assert capacity <= cgroups.budget(str(shm_path), capacity).memory
    assert "secretKeyRef" in variables["TENSORLIB_TOKEN"]["valueFrom"]


def test_compose_shares_the_volume_and_nothing_else():
    for service in load("compose.yaml")["services"].values():
        assert not {"ipc", "pid", "privileged", "cap_add"} & set(service)
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert service["volumes"][0].startswith("tensors:")


def test_the_examples_give_access_without_acls(shm_path):
    """ramfs has none, like the tmpfs of some kernels."""
    need_root()
    code = """
        from tensorlib_service.store.linux.access import admit
        store, groups = sys.argv[1] + "/store", set(map(int, sys.argv[2:]))
        os.setgroups([]); os.setgid(10001); os.setuid(10001)
        os.mkdir(store, 0o700)
        try:
            admit(os.open(store, os.O_RDONLY), groups)
        except tl.AccessDenied as error:
            print(error)
        print(os.stat(store).st_gid, oct(os.stat(store).st_mode)[-3:])
        os.rmdir(store)
    """
    if subprocess.run(["mount", "-t", "ramfs", "-o", "mode=1777", "ramfs", shm_path]).returncode:
        unavailable("a ramfs cannot be mounted")
    try:
        manifests = ("compose.yaml", "kubernetes/sidecar.yaml", "kubernetes/daemonset.yaml")
        texts = [(ROOT / "docker" / name).read_text() for name in manifests]
        for text in (page("guides/deployment.md"), *texts):
            groups = re.findall(r'TENSORLIB_\w+_GROUP(?:=|: "|, value: ")(\d+)', text)
            assert run_python(code, shm_path, *groups) == "10001 750"
        refused = run_python(code, shm_path, 10001, 10002)
        assert "use one group" in refused and refused.endswith("700")
    finally:
        subprocess.run(["umount", shm_path], check=True)


def test_the_daemon_set_reaches_gpu_nodes():
    tolerations = load("kubernetes/daemonset.yaml")["spec"]["template"]["spec"]["tolerations"]
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in tolerations


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_off_linux_the_import_says_so_before_anything_else_fails(platform):
    code = f"""if True:
        import sys
        sys.platform = {platform!r}
        sys.modules.update(dict.fromkeys(["ctypes", "fcntl", "mmap", "numpy"]))
        import tensorlib
    """
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"ImportError: tensorlib needs Linux, and this is {platform}; run it in" in said


def test_off_linux_the_command_says_so_in_one_line():
    code = "import sys, tensorlib_service.cli as cli; sys.platform = 'darwin'; cli.main()"
    result = subprocess.run([sys.executable, "-c", code, "ls"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("error: tensorlib needs Linux")


def test_systemd_has_no_complaint_about_the_units(tmp_path):
    if not shutil.which("systemd-analyze"):
        unavailable("systemd-analyze is not installed")
    for unit in (ROOT / "docker/systemd").iterdir():
        text = unit.read_text().replace("/usr/local/lib/tensorlib/bin/tensorlib", sys.executable)
        (tmp_path / unit.name).write_text(text)
    command = ["systemd-analyze", "verify", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "tensorlib" not in result.stderr, result.stderr


def test_the_health_check_fails_once_the_service_is_gone(serve, shm_path):
    def check(store):
        command = [sys.executable, ROOT / "docker/healthcheck.py"]
        variables = os.environ | {"TENSORLIB_STORE": str(store)}
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
        return result.returncode, result.stderr.startswith("no healthy service")

    service = serve()
    assert check(service.path) == (0, False)
    service.stop(signal.SIGKILL)
    assert check(service.path) == check(shm_path) == (1, True)


def test_the_manual_s_table_is_the_flags_of_serve():
    table = page("reference/settings.md")
    rows = re.findall(r"^\| `(--[a-z-]+)` \| `(TENSORLIB_\w+)` \|(.*?)\|", table, re.M)
    assert {row[:2] for row in rows} == {(flag.opts[0], flag.envvar) for flag in FLAGS}
    defaults = {name: default.strip() for name, _, default in rows}
    for flag in FLAGS:
        if flag.default not in (None, False):
            assert defaults[flag.opts[0]] == f"`{flag.default}`"


def test_every_variable_that_is_deployed_exists():
    known = {flag.envvar for flag in FLAGS} | {"TENSORLIB_TOKEN", "TENSORLIB_READ_TOKEN"}
    files = ["Dockerfile", "docker/compose.yaml", "docker/kubernetes/sidecar.yaml"]
    files += ["docker/systemd/tensorlib.service", *ROOT.glob("docs/**/*.md")]
    for file in files:
        found = set(re.findall(r"TENSORLIB_\w+", (ROOT / file).read_text()))
        assert found - {"TENSORLIB_IMAGE", "TENSORLIB_PURE"} <= known, file


def test_the_symptoms_are_quoted_from_real_messages():
    files = [*(ROOT / "service").rglob("*.py"), *(ROOT / "tensorlib").rglob("*.py")]
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    symptoms = re.findall(r'^\| (".*?) \|', page("guides/troubleshooting.md"), re.M)
    assert symptoms
    assert [text for text in re.findall('"(.*?)"', "".join(symptoms)) if text not in source] == []
