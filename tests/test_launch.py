"""The launch scripts, against stand-ins that only record how they were called."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

PLACE = ["--project=p", "--zone=z"]
AWKWARD = ["--out=my runs/a", "--encoders=it's=$(touch x);`b`"]


class Shell:
    def __init__(self, folder):
        self.folder, self.bin, self.log = folder, folder / "bin", folder / "calls"

    def stand_in(self, path, answers=(), status=0):
        """Prints the next of `answers` at each call."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            f"#!{sys.executable} -S\nimport json, sys\nlog = open({str(self.log)!r}, 'a+')\n"
            f"log.seek(0)\nprint(*{list(answers)!r}[len(log.readlines()):][:1])\n"
            f"print(json.dumps([{path.name!r}, *sys.argv[1:]]), file=log)\nsys.exit({status})\n"
        )
        path.chmod(0o755)

    def run(self, *command, **variables):
        path = f"{self.bin}{os.pathsep}/usr/bin{os.pathsep}/bin"
        variables = {"PATH": path, "PROJECT": "p", "ZONE": "z", "POLL_SECONDS": "0"} | variables
        options = {"env": variables, "cwd": self.folder, "capture_output": True, "text": True}
        return subprocess.run(command, **options, check=False)

    def tpu(self, *arguments, **variables):
        return self.run(ROOT / "launch" / "tpu.sh", *arguments, **variables)

    @property
    def calls(self):
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [json.loads(line) for line in lines]


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.stand_in(shell.bin / "gcloud")
    return shell


def test_shellcheck():
    scripts = [*ROOT.glob("launch/*.sh"), ROOT / ".ci" / "run"]
    shellcheck = Path(sys.executable).with_name("shellcheck")
    checked = subprocess.run([shellcheck, *scripts], capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("action", "variables", "expected"),
    [
        (
            "create",
            {"SPOT": "0"},
            "tpu-vm create jaxprobe --version=v2-alpha-tpuv5-lite --accelerator-type=v5litepod-8",
        ),
        (
            "create",
            {"SPOT": "1", "ACCELERATOR": "v4-32", "TPU_NAME": "n"},
            "tpu-vm create n --version=tpu-ubuntu2204-base --accelerator-type=v4-32 --spot",
        ),
        ("delete", {}, "tpu-vm delete jaxprobe"),
        ("delete", {"QUEUED": "1"}, "queued-resources delete jaxprobe --force"),
        ("fetch runs/a here", {}, "tpu-vm scp --recurse jaxprobe:jaxprobe/runs/a here --worker=0"),
    ],
)
def test_tpu_commands_and_their_dry_runs(shell, action, variables, expected):
    command = ["gcloud", "compute", "tpus", *expected.split(), *PLACE]
    printed = shell.tpu("--dry_run", *action.split(), **variables).stdout
    assert (shlex.split(printed.splitlines()[-1]), shell.calls) == (command, [])
    assert shell.tpu(*action.split(), **variables).returncode == 0
    assert shell.calls == [command]


@pytest.mark.parametrize(("last_state", "status"), [("ACTIVE", 0), ("FAILED", 1)])
def test_a_queued_request_is_waited_for(shell, last_state, status):
    shell.stand_in(shell.bin / "gcloud", ["", "WAITING_FOR_RESOURCES", last_state])
    assert shell.tpu("create", QUEUED="1", SPOT="1").returncode == status
    assert [call[4] for call in shell.calls] == ["create", "describe", "describe"]
    assert {"--spot", "--node-id=jaxprobe"} <= set(shell.calls[0])


def remote_command(call):
    assert "--worker=all" in call
    return next(one for one in call if one.startswith("--command=")).removeprefix("--command=")


def test_setup_copies_the_code_and_sends_valid_commands(shell):
    shell.stand_in(shell.bin / "git")
    assert shell.tpu("setup", NFS="server:/share").returncode == 0
    archive, copy, mount, install = shell.calls
    assert f"--output={copy[5]}" in archive
    assert "mount server:/share /mnt/shared" in remote_command(mount)
    for call in (mount, install):
        assert shell.run("bash", "-n", "-c", remote_command(call)).returncode == 0


def test_flags_reach_every_worker_as_typed(shell):
    shell.stand_in(shell.folder / "jaxprobe" / ".venv" / "bin" / "jaxprobe")
    shell.tpu("run", *AWKWARD)
    shell.run("bash", "-c", remote_command(shell.calls[0]))
    assert shell.calls[1] == ["jaxprobe", "run", "--platform=tpu", "--distributed", *AWKWARD]


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["destroy"], {}),
        (["delete", "--dry_run"], {}),
        (["create"], {"ZONE": ""}),
        (["create"], {"ACCELERATOR": "v99-8"}),
    ],
)
def test_a_mistake_calls_nothing(shell, arguments, variables):
    finished = shell.tpu(*arguments, **variables)
    assert (finished.returncode, finished.stderr[:7], shell.calls) == (1, "tpu.sh:", [])


def test_a_failure_of_gcloud_is_passed_on(shell):
    shell.stand_in(shell.bin / "gcloud", status=3)
    assert shell.tpu("run").returncode == 3


@pytest.mark.parametrize(("driver", "extra"), [("580.65.06", "cuda13"), ("550.54", "cuda12")])
def test_the_gpu_script_follows_the_driver(shell, driver, extra):
    shell.stand_in(shell.bin / "nvidia-smi", [f"{driver}\n{driver}"])
    shell.stand_in(shell.folder / "launch" / "setup.sh")
    shell.stand_in(shell.folder / ".venv" / "bin" / "jaxprobe")
    shell.run(shutil.copy(ROOT / "launch" / "gpu.sh", shell.folder / "launch"), *AWKWARD)
    assert shell.calls[1:] == [["setup.sh", extra], ["jaxprobe", "run", "--platform=gpu", *AWKWARD]]


@pytest.mark.parametrize(("gpus", "platform"), [("4", "gpu"), ("", "cpu")])
def test_the_slurm_script(shell, gpus, platform):
    shell.stand_in(shell.bin / "srun")
    shell.stand_in(jaxprobe := shell.folder / ".venv" / "bin" / "jaxprobe")
    variables = {"SLURM_SUBMIT_DIR": str(shell.folder), "SLURM_GPUS_ON_NODE": gpus}
    shell.run(ROOT / "launch" / "slurm.sh", *AWKWARD, **variables)
    (call,) = shell.calls
    assert call[2:] == [str(jaxprobe), "run", f"--platform={platform}", "--distributed", *AWKWARD]


def test_the_manuals_tpu_commands(shell):
    (lines,) = re.findall(
        r"```sh\n(export PROJECT.*?)```", (ROOT / "docs/scale.md").read_text(), re.S
    )
    shell.stand_in(shell.bin / "gcloud", ["", "ACTIVE"])
    shell.stand_in(shell.bin / "git")
    (shell.folder / "launch").symlink_to(ROOT / "launch")
    assert shell.run("bash", "-ec", lines).returncode == 0
    actions = [call[4] for call in shell.calls if call[0] == "gcloud"]
    assert actions == ["create", "describe", "scp", "ssh", "ssh", "ssh", "scp", "delete"]
