"""A one-node Slurm and a Ray cluster, each in a network that has nothing but loopback.

Ray calls outside addresses as it starts, and both listen on every interface.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest

from tests.support import running, wait_until

SLURM = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/node.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
KillWait=5
MaxArraySize={array_limit}
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:4
PartitionName=gpu Nodes={host} Default=YES
"""


@dataclass(frozen=True)
class Network:
    prefix: list[str]  # puts a command in it
    environment: dict[str, str]

    def start(self, *command, **options):
        return running([*self.prefix, *command], env=self.environment, **options)

    def ask(self, *command):
        words = [*self.prefix, *map(str, command)]
        return subprocess.run(words, env=self.environment, capture_output=True, text=True).stdout


@contextmanager
def loopback_only(**environment):
    """All that is still in the network at the end is killed."""
    is_root = os.geteuid() == 0
    command = ["unshare", "--net", *["--map-root-user"] * (not is_root)]
    command += ["sh", "-c", "ip link set lo up && echo ready && exec sleep infinity"]
    if not shutil.which("unshare"):
        pytest.skip("needs a network namespace")
    with running(command) as holder:
        if holder.stdout.readline() != "ready\n":
            pytest.skip("needs a network namespace")
        network = os.readlink(f"/proc/{holder.pid}/ns/net")
        assert network != os.readlink("/proc/self/ns/net")
        as_user = [] if is_root else ["--user", "--preserve-credentials"]
        try:
            yield Network(
                ["nsenter", f"--target={holder.pid}", "--net", *as_user],
                {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **environment},
            )
        finally:
            for process in psutil.process_iter():  # daemons leave their process group
                with suppress(OSError, psutil.Error):
                    if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                        process.kill()


@contextmanager
def slurm(folder, array_limit):
    """Its four GPUs are only declared."""
    if not (shutil.which("slurmctld") and os.geteuid() == 0):
        pytest.skip("needs Slurm, and to be root")
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    for index, device in enumerate(["null", "zero", "full", "random"]):
        (folder / f"gpu{index}").symlink_to(f"/dev/{device}")
    host = socket.gethostname().partition(".")[0]
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
    config = folder / "slurm.conf"
    config.write_text(SLURM.format(host=host, folder=folder, array_limit=array_limit))
    with loopback_only(SLURM_CONF=str(config)) as network, ExitStack() as stack:
        # Slurm's getaddrinfo finds no IPv4 at all while 127.0.0.1 is the only such address.
        network.ask("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(network.start(daemon, "-D", stdout=subprocess.DEVNULL))
        wait_until(lambda: network.ask("sinfo", "--noheader", "--format=%T") == "idle\n", 60)
        yield network


@contextmanager
def ray_cluster(folder):
    """One that already runs, outside the working folder, with four declared GPUs."""
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    folder.mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    head = (
        "import ray, time; ray.init(address='local', include_dashboard=False, num_cpus=4, "
        "num_gpus=4, _node_ip_address='127.0.0.1', object_store_memory=10**8); "
        "open('ready', 'w'); time.sleep(3600)"
    )
    with (
        tempfile.TemporaryDirectory() as short,  # the path of a socket has a limit
        loopback_only(
            HOME=str(folder),
            RAY_TMPDIR=short,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        ) as network,
        network.start(sys.executable, "-c", head, cwd=folder) as process,
    ):
        wait_until(lambda: (folder / "ready").exists() or process.poll() is not None)
        assert process.poll() is None, process.stdout.read()
        yield network
