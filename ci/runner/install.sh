#!/bin/bash
# Makes this machine the runner for one target. Run it as root, from a clone. See docs/runners.md.
set -euo pipefail

if [[ $# -ne 3 ]]; then
  echo "usage: ci/runner/install.sh OWNER/REPOSITORY TARGET actions-runner-linux-x64-VERSION.tar.gz" >&2
  exit 2
fi
repository=$1 target=$2 runner_archive=$(realpath -e "$3")
here=$(dirname "$(realpath "$0")")
home=/var/lib/kernelgate
key=/etc/kernelgate/signing-key.pem
cd "$here/../.."

for tool in docker git nvidia-ctk nvidia-smi python3; do
  if ! command -v "$tool" >/dev/null; then
    echo "error: $tool is not installed. docs/runners.md lists what a runner needs." >&2
    exit 3
  fi
done

# kernelgate itself, for `keygen` now and for `doctor` later.
python3 -m venv /opt/kernelgate
/opt/kernelgate/bin/pip install --quiet .
labels=$(/opt/kernelgate/bin/kernelgate ci labels "$target")

# The GPU container runtime.
nvidia-ctk runtime configure --runtime=docker
systemctl restart docker

# The account, the key and the settings. The hook and the settings are root's, so that no job can change them.
id kernelgate &>/dev/null || useradd --system --create-home --home-dir "$home" --groups docker kernelgate
install -d -o kernelgate -g kernelgate "$home/runner" "$home/evidence"
install -D -m 755 "$here/job-started.sh" /etc/kernelgate/job-started.sh
if [[ ! -e $key ]]; then
  /opt/kernelgate/bin/kernelgate keygen "$key" "$target" >/etc/kernelgate/policy-entry.yaml
  chown kernelgate "$key"
fi
cat >/etc/kernelgate/runner.env <<SETTINGS
ACTIONS_RUNNER_HOOK_JOB_STARTED=/etc/kernelgate/job-started.sh
KERNELGATE_WORKFLOW=$repository/.github/workflows/release.yml@refs/heads/${BRANCH:-main}
KERNELGATE_SIGNING_KEY=$key
KERNELGATE_EVIDENCE_ARCHIVE=$home/evidence
SETTINGS

# The runner. Its configuration asks for the registration token.
if [[ ! -e $home/runner/.runner ]]; then
  runuser -u kernelgate -- tar -xz -C "$home/runner" <"$runner_archive"
  (cd "$home/runner" && runuser -u kernelgate -- ./config.sh \
    --url "https://github.com/$repository" --name "$(hostname)-$target" --labels "$labels" --work _work)
fi
install -m 644 "$here/kernelgate-runner.service" /etc/systemd/system/
systemctl daemon-reload
systemctl enable --now kernelgate-runner

cat /etc/kernelgate/policy-entry.yaml
