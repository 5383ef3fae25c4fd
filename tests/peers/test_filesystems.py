"""Real kills, and real filesystems that fill up or lack direct I/O or holes."""

import contextlib
import hashlib
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import synthetic
from programs import KCONV, run, run_json

# One at a time, since they fill the memory and the disk.
pytestmark = pytest.mark.xdist_group("large")
SETUP = Path(__file__).resolve().parents[2] / "tools/setup.sh"
COMMANDS = {
    "dequant": ("--max-shard-size", "40M"),
    "quantize": ("--type", "native"),
    "extract": ("--compact",),
}


def digests(path):
    """A spine records where its experts are, and so is left to verify."""
    files = [path] if path.is_file() else [p for p in path.rglob("*") if p.is_file()]
    return {
        str(p.relative_to(path)): hashlib.sha256(p.read_bytes()).digest()
        for p in files
        if "spine" not in p.name
    }


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@contextlib.contextmanager
def mounted(folder, *words):
    folder.mkdir()
    result = subprocess.run(["mount", *map(str, words), folder], capture_output=True, text=True)
    if result.returncode != 0:
        pytest.skip(f"cannot mount here: {result.stderr.strip()}")
    try:
        yield folder
    finally:
        run("umount", "--lazy", folder)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "first_k_dense_replace": 0}
    folder = tmp_path_factory.mktemp("k2") / "source"
    return synthetic.write_k2(folder, num_hidden_layers=8, n_routed_experts=16, **sizes)


@pytest.fixture(scope="module", params=COMMANDS)
def job(request, source):
    """The command line for any source and output, and the digests of an unbroken run."""

    def words(source, out):
        return [KCONV, request.param, source, out, *COMMANDS[request.param]]

    whole = source.parent / request.param
    total = run_json(*words(source, whole))["total_bytes"]
    return words, digests(whole), total


def expect_whole(out, job):
    assert digests(out) == job[1]
    run(KCONV, "verify", out, "--checksums")


def kill_until_done(words):
    """Gives it longer each time, and returns how often it was killed."""
    chance = random.Random(1)
    for kills in range(200):
        process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        time.sleep(chance.uniform(0, 0.01 * 1.15**kills))
        process.kill()
        _, errors = process.communicate()
        if process.returncode == 0:
            return kills
        assert process.returncode == -9, errors
    raise AssertionError("it never finished")


@pytest.mark.parametrize("flags", [(), ("--consume-source",)], ids=["plain", "consuming"])
def test_sigkill_at_any_time(job, source, flags, tmp_path):
    copy = shutil.copytree(source, tmp_path / "source")
    assert kill_until_done([*job[0](copy, tmp_path / "out"), *flags]) > 0
    expect_whole(tmp_path / "out", job)
    assert bool(list(copy.glob("*.safetensors"))) != bool(flags)


def test_a_file_size_limit(job, source, tmp_path):
    words = job[0](source, tmp_path / "out")
    assert (
        "ulimit -f" in run("sh", "-c", 'ulimit -f 1000; exec "$@"', "sh", *words, status=4).stderr
    )
    run(*words)
    expect_whole(tmp_path / "out", job)


def test_a_disk_that_fills_while_it_is_written(job, source, tmp_path):
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", f"size={job[2] + 2**24}", "small") as disk:
        words = job[0](source, disk / "out")
        for _ in range(20):
            process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            journal = disk / "out.kconv.journal"
            while process.poll() is None and not (disk / "out").exists():
                with contextlib.suppress(FileNotFoundError):
                    if journal.stat().st_size > 0:
                        break
            subprocess.run(
                ["fallocate", "-l", str(job[2] // 2), disk / "other"], capture_output=True
            )
            _, errors = process.communicate()
            (disk / "other").unlink()
            if process.returncode != 0:
                break
            run("sh", "-c", 'rm -r "$0"/out*', disk)
        assert process.returncode == 4 and b"No space left" in errors
        run(*words)
        expect_whole(disk / "out", job)


def test_consuming_fits_where_both_would_not(job, source, tmp_path):
    room = max(job[2], size_of(source)) + size_of(source) // 2
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", f"size={room}", "small") as disk:
        words = job[0](shutil.copytree(source, disk / "source"), disk / "out")
        assert "free some space" in run(*words, status=4).stderr
        run(*words, "--consume-source")
        expect_whole(disk / "out", job)


def test_a_filesystem_without_direct_io(job, source, tmp_path):
    with mounted(tmp_path / "disk", "-t", "ramfs", "plain") as disk:
        run("dd", "if=/dev/zero", f"of={disk}/trial", "count=1", "bs=4k", "oflag=direct", status=1)
        run(*job[0](shutil.copytree(source, disk / "source"), disk / "out"))
        expect_whole(disk / "out", job)


def test_a_filesystem_without_holes(source, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("mounting an image needs root")
    run(SETUP, "exfat-fuse", "exfatprogs")
    run("truncate", "-s", "600M", tmp_path / "image")
    run("mkfs.exfat", tmp_path / "image")
    with mounted(tmp_path / "disk", "-t", "exfat-fuse", "-o", "loop", tmp_path / "image") as disk:
        assert "add --compact" in run(KCONV, "extract", source, disk / "out", status=4).stderr
        assert not list(disk.iterdir())
        run(KCONV, "extract", source, disk / "out", "--compact")
        run(KCONV, "verify", disk / "out", "--source", source)
