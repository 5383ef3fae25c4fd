"""Four parts, one of them killed and run again, give the bytes of one run. Start it with ./run."""

import filecmp
import os
import subprocess
import time
from pathlib import Path

import pytest

import synthetic
from programs import BIN, KCONV, run, run_json

EXAMPLE = Path(__file__).resolve().parents[2] / "docs/convert.sbatch"
FLAGS = ("--type", "Q4_K_M", "--split-max-size", "20M")

# Runs kconv, and kills the third part once it has recorded a piece.
KILLER = """
journal=$1; shift
rank=${OMPI_COMM_WORLD_RANK:-${SLURM_ARRAY_TASK_ID:-$SLURM_PROCID}}
[ "$rank" = 2 ] || exec "$@"
"$@" --threads 1 &
until grep -qs '^done' "$journal"; do sleep 0.01; done
kill -9 $!
wait $! || true
"""

SLURM = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=4096
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k2")
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 1024, "first_k_dense_replace": 0}
    synthetic.write_k2(folder / "source", num_hidden_layers=8, n_routed_experts=16, **sizes)
    run(KCONV, "quantize", folder / "source", folder / "whole/a.gguf", *FLAGS)
    return folder / "source"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM.format(folder))
    (folder / "key").write_bytes(os.urandom(64))
    munge = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    commands = [["munged", "-Ff", f"--socket={folder}/munge.socket", *munge]]
    commands += [["slurmctld", "-D"], ["slurmd", "-D"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", str(BIN), prepend=":")
        daemons = []
        for command in commands:
            daemons.append(subprocess.Popen(command))
            time.sleep(1)
        try:
            run("timeout", 60, "srun", "true")
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def words(source, folder):
    return [KCONV, "quantize", source, folder / "a.gguf", *FLAGS]


def with_killer(source, folder):
    (folder / "killer").write_text(KILLER)
    journal = folder / "a.gguf.kconv.part-3-of-4.journal"
    return ["sh", folder / "killer", journal, *words(source, folder), "--part", "auto"]


def rerun_the_third(source, folder, *launcher):
    again = run_json(*launcher, *words(source, folder), "--part", "3/4")
    assert 0 < again["resumed_bytes"] < again["total_bytes"]
    assert not list(folder.glob("a-*.gguf"))


def join(source, folder):
    joined = run_json(*words(source, folder))
    assert joined["resumed_bytes"] == joined["total_bytes"]
    expected = sorted((source.parent / "whole").glob("*.gguf"))
    assert len(expected) > 4
    assert all(filecmp.cmp(path, folder / path.name, shallow=False) for path in expected)
    run(KCONV, "verify", folder / "a.gguf", "--checksums")


def test_mpirun(source, tmp_path):
    mpirun = (
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
    )
    run(*mpirun, "-n", 4, *with_killer(source, tmp_path))
    rerun_the_third(source, tmp_path, *mpirun, "-n", 1)
    join(source, tmp_path)


def test_slurm_tasks(slurm, source, tmp_path):
    run("srun", "-n", 4, *with_killer(source, tmp_path))
    rerun_the_third(source, tmp_path, "srun")
    join(source, tmp_path)


def test_slurm_array(slurm, source, tmp_path):
    command = " ".join(map(str, with_killer(source, tmp_path)))
    run("sbatch", "--wait", "--array=0-3", "--mem=1G", "--chdir", tmp_path, "--wrap", command)
    rerun_the_third(source, tmp_path, "srun")
    join(source, tmp_path)


def test_the_example(slurm, source, tmp_path):
    run("sbatch", "--wait", "-c", 1, "--chdir", tmp_path, EXAMPLE, *words(source, tmp_path)[1:])
    assert "wrote part 4 of 4" in next(tmp_path.glob("slurm-*.out")).read_text()
    assert run_json(*words(source, tmp_path))["already_finished"]
    join(source, tmp_path)
