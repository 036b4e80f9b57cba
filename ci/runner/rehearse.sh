#!/bin/bash
# Runs install.sh for real in a scratch root: a copy-on-write view of this Debian machine, which is thrown away.
# As root: ci/runner/rehearse.sh [RUNNER_ARCHIVE]
#
# Stand-ins play what needs a GPU, GitHub or a running Docker. systemctl is real, but in a chroot it starts nothing.
# An archive given here must not register anywhere, so replace its bin/Runner.Listener first.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  project=$(realpath "$(dirname "$0")/../..")
  mkdir "$scratch/given"
  git -c safe.directory="$project" -C "$project" ls-files -z | tar -C "$project" --null -T - -cf "$scratch/given/project.tar"
  [[ $# -eq 0 ]] || cp "$1" "$scratch/given/runner.tar.gz"
  # shellcheck disable=SC2016
  unshare --mount --pid --fork bash -euc '
    cd "$0"; mkdir layers root; mount -t tmpfs none layers; mkdir layers/{upper,work}
    mount -t overlay none -o "lowerdir=/,upperdir=$0/layers/upper,workdir=$0/layers/work" root
    mount -t proc none root/proc; mount --rbind /dev root/dev; mount -t tmpfs none root/tmp
    rm -rf root/run; mkdir root/run
    rm -f root/etc/resolv.conf; cp /etc/resolv.conf root/etc/
    cp given/* root/tmp/; mkdir root/tmp/project; tar -xf given/project.tar -C root/tmp/project
    chroot root env -u DOCKER_HOST -u TMPDIR PATH=/tmp/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
      SYSTEMD_OFFLINE=1 /tmp/project/ci/runner/rehearse.sh --inside' "$scratch"
  exit
fi

[[ -f /tmp/project.tar && $PPID -le 1 ]] || { echo "error: --inside is for the script's own use." >&2 && exit 2; }
trap 'echo "error: the rehearsal failed at line $LINENO: $BASH_COMMAND" >&2' ERR
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d # apt starts no service
if ! hash dockerd git-lfs systemd-analyze pgrep 2>/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends docker.io git-lfs procps systemd >/dev/null
fi

script() {
  mkdir -p "$(dirname "$1")" && { echo '#!/bin/bash -e' && cat; } >"$1" && chmod 755 "$1"
}
script /tmp/bin/nvidia-smi </dev/null
script /tmp/bin/nvidia-ctk </dev/null
script /tmp/bin/docker <<<'cat /tmp/containers'
script /tmp/bin/systemctl <<'SCRIPT' # a chroot runs no service, so a file says whether the runner listens
case "$*" in
  "is-active --quiet kernelgate-runner") exec test -e /tmp/listening ;;
  "start kernelgate-runner") touch /tmp/listening ;;
  "stop kernelgate-runner") rm /tmp/listening ;;
  "restart docker" | daemon-reload) test ! -e /tmp/listening ;;
esac
exec /bin/systemctl "$@"
SCRIPT
if [[ ! -e /tmp/runner.tar.gz ]]; then
  script /tmp/runner/bin/installdependencies.sh <<<'((EUID == 0)); touch /usr/lib/runner-dependencies'
  # shellcheck disable=SC2016
  script /tmp/runner/config.sh <<<'((EUID != 0)); test -e /usr/lib/runner-dependencies; read -r; echo "$* $REPLY" >.runner'
  script /tmp/runner/run.sh </dev/null
  tar -czf /tmp/runner.tar.gz -C /tmp/runner .
fi
mkdir -p /etc/docker
echo '{"log-driver": "local", "exec-opts": ["native.cgroupdriver=systemd"]}' >/etc/docker/daemon.json

cd /tmp/project
umask 077
install_runner() { ci/runner/install.sh owner/repo sm70 /tmp/runner.tar.gz; }
refused() { ! "${@:2}" 2>/tmp/error </dev/null && grep -q "$1" /tmp/error; }

echo training >/tmp/containers
refused "would lose their GPU: training" install_runner
refused "is not GitHub's runner" ci/runner/install.sh owner/repo sm70 README.md
test ! -e /opt/kernelgate
: >/tmp/containers

# With no token it breaks off. The next run finishes, and a third asks for nothing and keeps the key.
if install_runner </dev/null; then false; fi
key=$(sha256sum /etc/kernelgate/signing-key.pem)
install_runner <<<TOKEN
BRANCH=trunk install_runner </dev/null | grep 'targets: \[sm70\]'
sha256sum --quiet --check <<<"$key"
test -e /tmp/listening

# A run that breaks off after it has stopped the runner starts it again.
refused "No target" ci/runner/install.sh owner/repo sm61 /tmp/runner.tar.gz
test -e /tmp/listening

grep -q -- '--url https://github.com/owner/repo .* --labels self-hosted,v100 .* TOKEN' /var/lib/kernelgate/runner/.runner
grep -q 'release.yml@refs/heads/trunk' /etc/kernelgate/runner.env
test "$(stat -c '%U %a' /etc/kernelgate/signing-key.pem)" = "kernelgate 600"
runuser -u kernelgate -- test -x /etc/kernelgate/job-started.sh -a ! -w /etc/kernelgate/job-started.sh
runuser -u kernelgate -- /opt/kernelgate/bin/kernelgate ci labels sm70
/opt/kernelgate/bin/pip check
test "$(tr -d ' \n' </etc/docker/daemon.json)" = '{"log-driver":"local","exec-opts":["native.cgroupdriver=cgroupfs"]}'
systemd-analyze verify /etc/systemd/system/kernelgate-runner.service
systemctl is-enabled kernelgate-runner
echo "install.sh passed its rehearsal."
