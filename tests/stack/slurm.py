"""A real SLURM of three nodes, in network, mount, process and host-name namespaces of its own."""

import contextlib
import os
import re
import subprocess
import time

import psutil

from rig import BIN, REPO, clean_env, wait_until

NODES, CPUS = ("n1", "n2", "n3"), 16

_CONFIG = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/head.pid
SlurmctldLogFile={folder}/head.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_BOOT = """
set -e
ip link set lo up
# SLURM resolves no address unless an interface besides lo has one. Both ends stay in this namespace.
ip link add here type veth peer name there
ip address add 192.0.2.1/24 dev here
ip link set here up
mount --bind "$0/hosts" /etc/hosts
# Agents clear away the folders of processes that they cannot see.
mkdir -p -m 700 /tmp/rankwatch-0
mount -t tmpfs -o mode=700 none /tmp/rankwatch-0
mount -t tmpfs none /dev/shm
hostname head
slurmctld -D &
for node in "$@"; do unshare --uts sh -c 'hostname $0.cluster; exec slurmd -D -N $0' "$node" & done
touch "$0/booted"
wait
"""


class Slurm:
    """Each node has two pretended GPUs, and a host name with a domain that SLURM does not know of."""

    def __init__(self, folder):
        self.folder = folder
        nodes = (
            f"NodeName={name} NodeAddr=127.0.0.1 Port={7001 + at} CPUs={CPUS} Gres=gpu:h100:2"
            for at, name in enumerate(NODES)
        )
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, nodes="\n".join(nodes)))
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-1] Flags=amd_gpu_env\n")
        names = " ".join(f"{name} {name}.cluster" for name in NODES)
        (folder / "hosts").write_text(f"127.0.0.1 localhost head {names}\n")
        for name in ("gpu0", "gpu1"):
            (folder / name).touch()
        path = f"{BIN}:{os.environ['PATH']}:/usr/sbin"
        self._env = clean_env(SLURM_CONF=folder / "slurm.conf", PATH=path, RANKWATCH_STRICT=1)
        # When the first process of a process namespace dies, the kernel ends all the others.
        spaces = ["--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (folder / "boot.log").open("w") as log:
            command = ["setpriv", "--pdeathsig=KILL", "unshare", *spaces, "bash", "-c", _BOOT, folder, *NODES]
            self._unshare = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        with contextlib.ExitStack() as unless_up:
            unless_up.callback(self.close)
            wait_until(self._has_booted, "the namespaces")
            (self._first,) = psutil.Process(self._unshare.pid).children()
            wait_until(lambda: self.states() == dict.fromkeys(NODES, "idle"), "the nodes")
            unless_up.pop_all()

    def _has_booted(self):
        assert self._unshare.poll() is None, (self.folder / "boot.log").read_text()
        return (self.folder / "booted").exists()

    def run(self, *command, input=None, check=True, **env):
        """In the cluster, from the repository's root."""
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--mount", "--uts", "--pid"]
        done = subprocess.run(
            [*enter, "env", f"--chdir={REPO}", *map(str, command)],
            env={**self._env, **{name: str(value) for name, value in env.items()}},
            input=input,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def states(self):
        lines = self.run("sinfo", "--Node", "--noheader", "--format=%N %T", check=False).splitlines()
        return dict(line.split() for line in lines)

    def submit(self, folder, *arguments, **env):
        """Returns the job's id. Its output and its runs go to `folder`."""
        options = ["--parsable", f"--output={folder}/output.txt"]
        return self.run("sbatch", *options, *arguments, RANKWATCH_DIR=folder / "runs", **env).strip()

    def job(self, job_id):
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job_id)))

    def wait(self, job_id):
        def ended():
            # Each look starts three programs.
            time.sleep(0.4)
            return (job := self.job(job_id))["JobState"] in ("COMPLETED", "FAILED", "CANCELLED") and job

        return wait_until(ended, f"job {job_id}", timeout_s=300)

    def close(self):
        self._unshare.kill()
        self._unshare.wait()
