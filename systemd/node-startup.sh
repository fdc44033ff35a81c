#!/bin/bash
# The startup-script that joins a VM with a plain image to a cluster. It runs on every boot.
#
# It reads these metadata items of the instance template:
#   slurm-controller  HOST or HOST:PORT of slurmctld
#   munge-key         projects/P/secrets/NAME in Secret Manager, or gs://BUCKET/OBJECT
#   ebbtide-files     gs://BUCKET/FOLDER with the four ebbtide-agent* files, if the image lacks them
#   site-script       optional: a script to run before staging, such as one that mounts NFS
set -euo pipefail

metadata_url=http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance
storage_url=${STORAGE_EMULATOR_HOST:-https://storage.googleapis.com}
root=${DESTDIR:-}
PATH=$root/usr/local/bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

die() {
    echo "node-startup: $*" >&2
    exit 1
}

fetch() { curl --fail --silent --show-error --retry 8 --retry-connrefused --max-time 300 "$@"; }
metadata() { fetch --noproxy '*' --header 'Metadata-Flavor: Google' "$metadata_url/$1"; }
item() { metadata "attributes/$1" || die "add the metadata item $1 to the instance template"; }

# The token goes through a pipe: every user can read a command line.
fetch_as_vm() {
    metadata service-accounts/default/token |
        python3 -c 'import json, sys; print("Authorization: Bearer", json.load(sys.stdin)["access_token"])' |
        fetch --header @- "$@"
}

download() {
    local path=${1#gs://} object
    object=$(python3 -c 'import sys, urllib.parse; print(urllib.parse.quote(sys.argv[1], ""))' "${path#*/}")
    fetch_as_vm --output "$2" "$storage_url/storage/v1/b/${path%%/*}/o/$object?alt=media" ||
        die "cannot read $1; grant the VM's account roles/storage.objectViewer on it"
}

install_agent() {
    local folder file
    folder=$(item ebbtide-files)
    for file in ebbtide-agent.service ebbtide-agent-boot.service ebbtide-agent-job; do
        download "${folder%/}/$file" "$work/$file"
        case $file in
        *.service) install -D -m 644 "$work/$file" "$root/etc/systemd/system/$file" ;;
        *) install -D -m 755 "$work/$file" "$root/usr/local/bin/$file" ;;
        esac
    done
    # The program comes last, as its presence says that all of this is done. An older folder has only `ebbtide`.
    if (download "${folder%/}/ebbtide-agent" "$work/program") 2>"$work/error"; then
        # Site scripts and older units say `ebbtide agent`, which the agent understands too.
        ln -sf ebbtide-agent "$root/usr/local/bin/ebbtide"
        install -m 755 "$work/program" "$root/usr/local/bin/ebbtide-agent"
    elif (download "${folder%/}/ebbtide" "$work/program") 2>/dev/null; then
        install -m 755 "$work/program" "$root/usr/local/bin/ebbtide"
    else
        cat "$work/error" >&2
        exit 1
    fi
}

# The package has the job script in /usr/bin, and install_agent in /usr/local/bin. A policy may name either.
link_job_script() {
    local packaged=/usr/bin/ebbtide-agent-job fetched=/usr/local/bin/ebbtide-agent-job
    if [ ! -e "$root$packaged" ] && [ -e "$root$fetched" ]; then
        mkdir -p "$root/usr/bin"
        ln -sf "$fetched" "$root$packaged"
    elif [ ! -e "$root$fetched" ] && [ -e "$root$packaged" ]; then
        ln -sf "$packaged" "$root$fetched"
    fi
}

agent() {
    if command -v ebbtide-agent >/dev/null; then ebbtide-agent "$@"; else ebbtide agent "$@"; fi
}

install_packages() {
    if command -v apt-get >/dev/null; then
        apt-get -o DPkg::Lock::Timeout=300 update
        DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends \
            slurmd slurm-client munge mdadm e2fsprogs quota
    else
        dnf install -y epel-release
        dnf install -y slurm slurm-slurmd munge mdadm e2fsprogs quota
    fi
}

install_munge_key() {
    local place
    place=$(item munge-key)
    case $place in
    gs://*/*) download "$place" "$work/munge.key" ;;
    projects/*/secrets/*)
        [[ $place == */versions/* ]] || place+=/versions/latest
        fetch_as_vm --output "$work/secret" "https://secretmanager.googleapis.com/v1/$place:access" ||
            die "cannot read $place; grant the VM's account roles/secretmanager.secretAccessor on it"
        python3 -c 'import json, sys; print(json.load(sys.stdin)["payload"]["data"])' <"$work/secret" |
            base64 --decode >"$work/munge.key"
        ;;
    *) die "munge-key must be projects/P/secrets/NAME or gs://BUCKET/OBJECT" ;;
    esac
    install -D -m 400 "$work/munge.key" "$root/etc/munge/munge.key"
    chown munge: "$root/etc/munge/munge.key"
}

configure_slurmd() {
    local controller
    controller=$(item slurm-controller)
    [[ $controller =~ ^[A-Za-z0-9.:,-]+$ ]] || die "slurm-controller must be HOST or HOST:PORT"
    mkdir -p "$root/etc/systemd/system/slurmd.service.d"
    cat >"$root/etc/systemd/system/slurmd.service.d/ebbtide.conf" <<UNIT
[Unit]
# A configless node has no slurm.conf.
ConditionPathExists=
Requires=ebbtide-agent-boot.service
# With Requires=, a restart of munge would take slurmd along.
Wants=munge.service

[Service]
ExecStart=
ExecStart=$(command -v slurmd) -D --conf-server $controller
UNIT
    # Until slurmd has started, scontrol has no configuration with which to drain a sick node.
    mkdir -p "$root/etc/systemd/system/ebbtide-agent-boot.service.d"
    printf '[Service]\nEnvironment=SLURM_CONF_SERVER=%s\n' "$controller" \
        >"$root/etc/systemd/system/ebbtide-agent-boot.service.d/controller.conf"
}

command -v ebbtide-agent >/dev/null || command -v ebbtide >/dev/null || install_agent
agent mark install
link_job_script
for program in slurmd scancel munged mdadm mkfs.ext4; do
    command -v "$program" >/dev/null || install_packages
done

agent mark configure
install_munge_key
configure_slurmd
# Only this script starts slurmd, so that it comes after the site's script on later boots too.
# Left to itself, this command would reload systemd three times.
SYSTEMCTL_SKIP_SYSV=1 systemctl disable --no-reload slurmd.service
systemctl daemon-reload
systemctl restart munge.service

items=$(metadata attributes/)
if grep -qx site-script <<<"$items"; then
    agent mark site
    item site-script >"$work/site-script"
    bash "$work/site-script" || die "site-script failed, so slurmd stays off"
fi

# This waits for the agent, and fails if it does.
systemctl restart slurmd.service
