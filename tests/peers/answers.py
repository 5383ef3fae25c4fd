"""Keeps the peers' answers, so that each is asked once about the same bytes. Ours always run."""

import functools
import hashlib
import inspect
import os
import pickle
import tempfile
import time
from pathlib import Path

from programs import PEERS

FOLDER = PEERS.parent / "answers"
# Set by "pytest --refresh".
refresh = False


@functools.cache
def pins():
    """What install.sh recorded: every version, and the CPU that llama.cpp was built for."""
    return [path.read_text() for path in sorted(PEERS.glob("kconv-*"))]


def file_digest(path):
    """Passes over holes, since some files have terabytes of them."""
    size = path.stat().st_size
    digest = hashlib.sha256(f"{size}".encode())
    with path.open("rb", buffering=0) as file:
        offset = 0
        while offset < size:
            try:
                offset = file.seek(offset, os.SEEK_DATA)
            except OSError:
                break
            data = file.read(1 << 20)
            digest.update(f"{offset}".encode() + data)
            offset += len(data)
    return digest.hexdigest()


def identity(argument):
    if isinstance(argument, Path) and argument.is_dir():
        files = sorted(path for path in argument.rglob("*") if path.is_file())
        return [(str(path.relative_to(argument)), file_digest(path)) for path in files]
    if isinstance(argument, Path):
        # A first split stands for the others too.
        stem, is_split, _ = argument.name.partition("-00001-of-")
        files = sorted(argument.parent.glob(f"{stem}-*-of-*.gguf")) if is_split else [argument]
        return [file_digest(path) for path in files]
    return argument


def forget_unused(days=14):
    for path in FOLDER.glob("*"):
        if path.stat().st_mtime < time.time() - days * 86400:
            path.unlink()


def cached(ask):
    """For a function that only asks a peer. A file or folder must be given as a Path."""
    source = Path(inspect.getfile(ask)).read_text()

    @functools.wraps(ask)
    def recall(*arguments):
        key = repr((pins(), source, ask.__name__, [identity(each) for each in arguments]))
        path = FOLDER / hashlib.sha256(key.encode()).hexdigest()
        if path.exists() and not refresh:
            path.touch()
            return pickle.loads(path.read_bytes())
        answer = ask(*arguments)
        FOLDER.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=FOLDER, delete=False) as file:
            pickle.dump(answer, file)
        os.replace(file.name, path)
        return answer

    return recall
