#!/usr/bin/env bash
# `make test-container` on a machine with no container engine and no image registry: podman runs
# the containers, on a base image made from Debian's packages. It needs root, Debian 12 or later,
# and docker-compose or micromamba. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'wait; rm -rf --one-file-system "$scratch"' EXIT

.ci/apt.sh aardvark-dns buildah catatonit debootstrap iproute2 iptables netavark podman runc

if ! command -v docker-compose >/dev/null; then
  micromamba create --quiet --yes --prefix "$scratch/compose" --channel conda-forge docker-compose &
  PATH=$PATH:$scratch/compose/bin
fi

# There may be no systemd here, crun refuses hybrid cgroups, and limits cannot be raised.
export CONTAINERS_CONF=$scratch/containers.conf BUILDAH_ISOLATION=chroot
cat >"$CONTAINERS_CONF" <<CONF
[containers]
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=4096:4096"]
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
CONF

export TESTS_ENGINE=podman TESTS_BASE_IMAGE=localhost/tensorlib-test-base TESTS_REQUIRE_ALL=1
if ! podman image exists "$TESTS_BASE_IMAGE"; then
  # shellcheck disable=SC1091
  suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $suite" | sed -n 1p)
  debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
    "$suite" "$scratch/base" "$mirror" >"$scratch/log" || { cat "$scratch/log" && exit 1; }
  rm "$scratch"/base/var/cache/apt/archives/*.deb
  # pip in the build trusts whom this machine trusts.
  bundle=/etc/ssl/certs/ca-certificates.crt
  cp "$bundle" "$scratch/base$bundle"
  tar -C "$scratch/base" -c . | podman import --quiet --change "ENV PIP_CERT=$bundle" \
    --change "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin" - "$TESTS_BASE_IMAGE"
fi

wait
make test-container ARGS="$*"
