#!/usr/bin/env bash
# Runs a command against a Docker engine of its own, on a Debian machine that has neither an engine
# nor a registry of images. It needs root. It exits 77, with the reason, on a machine that can have
# no engine. A download that fails, or an engine that hangs, is an error like any other.
#
#   tests/docker/private-engine.sh make test-docker
#
# The engine is Debian's, in a network namespace with no route out, so it touches none of the
# machine's network. buildah builds the image on a base from debootstrap, with this machine's pip
# settings. FEDCL_ENGINE_CACHE names a folder that keeps the programs and the layers between calls.
set -euo pipefail
cd "$(dirname "$0")/../.."

skip() { echo "No Docker engine can be started here: $1" >&2; exit 77; }
fail() { echo "The private engine has failed: $1" >&2; exit 1; }
[[ $(id -u) == 0 ]] || skip "that needs root"
command -v apt-get >/dev/null || skip "this is not Debian"

scratch=$(mktemp -d) namespace=fedcl-engine-$$ engine=
cache=${FEDCL_ENGINE_CACHE:-$scratch}
clean_up() {
    if [[ $engine ]]; then
        docker ps --quiet 2>/dev/null | xargs -r docker kill >/dev/null || true
        kill "$engine" 2>/dev/null && wait "$engine" || true
    fi
    ip netns delete "$namespace" 2>/dev/null || true
    findmnt -rn -o TARGET | grep "^$scratch/" | sort -r | xargs -r umount --lazy || true
    rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT
trap 'exit 143' TERM INT
quietly() { "$@" >>"$scratch/log" 2>&1 || { tail -n 40 "$scratch/log" >&2; return 1; }; }
step() { echo "[$SECONDS s] $1"; }

install_programs() {
    apt-get update -qq &&
        apt-get install -y -qq --no-install-recommends buildah debootstrap iproute2 iptables &&
        mkdir -p "$cache/debs" && cd "$cache/debs" &&
        apt-get download docker.io containerd runc tini &&
        # Unpacked and not installed, so that no service starts.
        for package in ./*.deb; do dpkg -x "$package" "$cache/programs" || return; done
}
[[ -d $cache/programs ]] || (quietly install_programs) || fail "its packages cannot be installed"
export PATH=$cache/programs/usr/sbin:$cache/programs/usr/bin:$PATH
if ! docker compose version >/dev/null 2>&1 && ! command -v docker-compose >/dev/null; then
    command -v micromamba >/dev/null || skip "Docker Compose is missing"
    [[ -d $cache/compose ]] ||
        quietly micromamba create -y -q -p "$cache/compose" -c conda-forge docker-compose ||
        fail "Docker Compose cannot be installed"
    export PATH=$PATH:$cache/compose/bin
fi

step "Starting the engine"
ip netns add "$namespace" || skip "no network namespace can be made"
ip -n "$namespace" link set lo up
export DOCKER_HOST=unix://$scratch/docker.sock
echo '{}' >"$scratch/daemon.json"
nsenter --net="/run/netns/$namespace" dockerd --host "$DOCKER_HOST" --dns 127.0.0.1 \
    --config-file "$scratch/daemon.json" --data-root "$scratch/data" --exec-root "$scratch/exec" \
    --pidfile "$scratch/pid" --init-path "$cache/programs/usr/bin/tini-static" \
    >"$scratch/engine.log" 2>&1 &
engine=$!
deadline=$((SECONDS + 120))
until timeout 20 docker info >/dev/null 2>&1; do
    kill -0 "$engine" 2>/dev/null || skip "dockerd says: $(tail -n 1 "$scratch/engine.log")"
    ((SECONDS < deadline)) || fail "dockerd runs and does not answer"
    sleep 0.5
done

export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$cache/layers" --runroot "$cache/run" "$@"; }
make_base() {
    local root=$scratch/root container
    debootstrap --variant=minbase --include=python3-venv,python-is-python3,ca-certificates \
        bookworm "$root" &&
        rm -rf "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,man,locale} &&
        container=$(buildah from scratch) && buildah add "$container" "$root" / &&
        buildah commit --rm "$container" base
}
step "Making a base image"
buildah inspect --type image base >/dev/null 2>&1 || quietly make_base ||
    fail "no base image can be made"

step "Building the image"
options=()
python3 -m pip config list | sed -En "s/^(global|:env:)\.(index-url|cert|find-links)='(.*)'$/\2 \3/p" |
    sort -u -k1,1 >"$scratch/settings"
{
    echo "[global]"
    while read -r key value; do
        echo "$key = $value"
        [[ ! -e $value ]] || options+=(--volume "$value:$value:ro")
        # A CPU build of PyTorch in pip's own folder of wheels saves the download.
        if compgen -G "$value/torch-*cpu*.whl" >/dev/null; then
            options+=(--build-arg "TORCH_INDEX=file://$value")
        fi
    done <"$scratch/settings"
} >"$cache/pip.conf"
[[ -z ${FEDCL_ENGINE_CACHE:-} ]] || options+=(--layers)
quietly buildah build --pull-never --format docker --file docker/Dockerfile --tag fedcl \
    --build-arg BASE=localhost/base --volume "$cache/pip.conf:/etc/pip.conf:ro" "${options[@]}" .
step "Loading it"
export FEDCL_TEST_IMAGE=fedcl:test
quietly buildah push fedcl "docker-archive:$scratch/image.tar:$FEDCL_TEST_IMAGE"
quietly docker load --input "$scratch/image.tar"
rm "$scratch/image.tar"
step "$(docker version --format 'Engine {{.Server.Version}}') has an image of $(
    docker images --format '{{.Size}}' "$FEDCL_TEST_IMAGE")"

"$@" &
wait $! # in the background, so that a signal is handled at once
