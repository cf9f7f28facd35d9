"""The container: a zip file with one JSON document and some .npy arrays. Nothing in it is code."""

import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..core.errors import Refusal, TooLargeError
from ..core.memory import require_room, show_bytes

VERSION = 3
_MANIFEST = "jaxrkhs.json"
_LONGEST_MANIFEST = 2**24


class Damaged(Exception):
    """The file breaks the format."""


def write(path: str, document: dict[str, Any], arrays: list[np.ndarray]) -> None:
    """Replace `path` in one step, so that a failure leaves an earlier file as it was."""
    manifest = json.dumps({"version": VERSION, **document}, allow_nan=False).encode()
    if len(manifest) > _LONGEST_MANIFEST:
        raise ValueError(f"The model's column names take {show_bytes(len(manifest))}. Fit on X.to_numpy().")
    target = Path(path).resolve()
    draft = target.parent / f".jaxrkhs-{secrets.token_hex(8)}.tmp"
    try:
        folder, name = os.path.split(path)
        if name in ("", ".", "..") or not os.path.isdir(folder or "."):
            open(path, "ab").close()  # No file can have this name, and the system says why.
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
                for i, array in enumerate(arrays):
                    with archive.open(zipfile.ZipInfo(f"{i}.npy"), "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, f"The model was not saved: {error.strerror or error}", path) from error
    finally:
        if draft.exists():
            draft.unlink()


def read(path: str) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The document and the arrays. No size that the file claims is allocated before it has been checked."""
    with open(path, "rb") as file:
        head, size = file.read(64), os.fstat(file.fileno()).st_size
        if _MANIFEST.encode() not in head and not (zipfile.is_zipfile(file) and _has_manifest(path, file)):
            raise ValueError(
                f"{path} is {'not a jaxrkhs model' if size else 'empty'}. rk.load opens only what rk.save "
                "wrote, and never a pickle."
            )
        with blaming(path), zipfile.ZipFile(file) as archive:
            document = _read_manifest(archive)
            if (version := document["version"]) <= VERSION:
                _require_room(path, archive, size)
                count = len(archive.infolist()) - 1
                return document, [_read_array(archive, f"{i}.npy") for i in range(count)]
    raise ValueError(
        f"{path} has format {version}, and this jaxrkhs reads formats up to {VERSION}. Upgrade jaxrkhs."
    )


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """Whatever goes wrong here is the file's fault."""
    try:
        yield
    except (Refusal, TooLargeError):
        raise
    except (
        *(Damaged, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError),
        *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError),
    ) as error:
        cause = str(error) if isinstance(error, Damaged) else f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{path} is truncated or damaged ({cause:.200}). Copy it again, or save the model again."
        ) from error


def _has_manifest(path: str, file: IO[bytes]) -> bool:
    with blaming(path), zipfile.ZipFile(file) as archive:
        return _MANIFEST in archive.namelist()


def _open(archive: zipfile.ZipFile, name: str) -> Any:
    # The other methods of compression unpack without a limit, whatever size the entry declares.
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Damaged(f"{name} is compressed, and rk.save compresses nothing")
    return archive.open(name)


def _read_manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    if (size := archive.getinfo(_MANIFEST).file_size) > _LONGEST_MANIFEST:
        raise Damaged(f"{_MANIFEST} is oversized, at {show_bytes(size)}")
    with _open(archive, _MANIFEST) as member:
        document = json.loads(member.read(size))
    if type(document["version"]) is not int or document["version"] < 1:
        raise Damaged(f"its format is {document['version']!r}")
    return document


def _require_room(path: str, archive: zipfile.ZipFile, size: int) -> None:
    if (claimed := sum(member.file_size for member in archive.infolist())) > size:
        raise Damaged(
            f"it holds {show_bytes(size)} and claims {show_bytes(claimed)}; rk.save compresses nothing"
        )
    advice = "Free some, or load it on a larger machine."
    require_room(f"Loading {path} takes", advice, host=3 * claimed, device=claimed)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with _open(archive, name) as member:
        if np.lib.format.read_magic(member) != (1, 0):
            raise Damaged(f"{name} is not of .npy version 1.0")
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.kind not in "biuf":
            raise Damaged(f"{name} has dtype {dtype}, and only numbers are read")
        if (size := math.prod(shape) * dtype.itemsize) != archive.getinfo(name).file_size - member.tell():
            raise Damaged(f"{name} claims the shape {shape}, and does not hold that many numbers")
        array = np.frombuffer(member.read(size), dtype).reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)
