"""The three layouts that `torch.save` has written: zip since 1.6, a run of pickles before, and tar at first."""

import struct
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from resrun.data.zips import LOCAL_HEADER
from resrun.errors import ModelError
from resrun.models.formats.open_file import Damaged, OpenFile
from resrun.models.formats.torch.pickles import MAX_BYTES, Call, Global, PickleReader, Reference, TooLarge
from resrun.models.formats.torch.records import Record
from resrun.system.text import some_of

SIGNATURE_BYTES = 265  # up to the end of tar's
MAX_AXES = 16
MAX_ZIP_DIRECTORY = 8 << 20  # bytes; about 100,000 storages
_MAX_TAR_HEADERS = 1 << 17  # bytes; there are four members

_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of the format before 1.6
_MAGIC_SPELLINGS = b"\x8a\x0a" + _MAGIC.to_bytes(10, "little"), b"L%dL" % _MAGIC

_STORAGE_TYPES = {  # the class's name without "Storage": the type of its items, and their bytes
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Bool": ("bool", 1),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "QInt8": ("int8", 1),
    "QInt32": ("int32", 4),
} | dict.fromkeys(("Byte", "Untyped", "_Untyped", "QUInt8", "QUInt4x2", "QUInt2x4"), ("uint8", 1))


@dataclass(frozen=True)
class Storage:
    """`size` bytes from `start` in a record, which tensors are views of."""

    record: Record
    start: int
    size: int
    dtype: str
    big_endian: bool = False


@dataclass(frozen=True)
class Saved:
    """A checkpoint's pickled object as plain data. `resolve` finds the storage or tensor that a reference means."""

    root: Any
    resolve: Callable[[Reference], Storage | Call | None]


def format_of(start: bytes) -> Callable[[OpenFile], Saved] | None:
    """The reader for a file that starts with these `SIGNATURE_BYTES`, if it may be a checkpoint."""
    if start.startswith(b"PK\x03\x04"):
        return _read_zip
    if any(magic in start[:32] for magic in _MAGIC_SPELLINGS):
        return _read_pickles
    if start[257:265] in (b"ustar\x0000", b"ustar  \x00"):
        return _read_tar
    return None


def _item_type(storage_class: object) -> tuple[str, int]:
    name = storage_class.name if isinstance(storage_class, Global) else "unknown"
    if (known := _STORAGE_TYPES.get(name.rpartition(".")[2].removesuffix("Storage"))) is None:
        raise Damaged(f"a storage is of type {name!r}")
    return known


def _storage(record: Record, storage_class: object, offset: object, count: object, big_endian: bool = False) -> Storage:
    dtype, item = _item_type(storage_class)
    if not (
        isinstance(offset, int) and isinstance(count, int) and 0 <= offset <= offset + count <= record.size // item
    ):
        raise Damaged("a storage is larger than its data")
    return Storage(record, offset * item, count * item, dtype, big_endian)


def _not_a_checkpoint(kind: str, names: list[str]) -> ModelError:
    return ModelError(
        f"it is a {kind} archive of {some_of(names) or 'nothing'}, not a PyTorch checkpoint. "
        "If the checkpoint is inside it, unpack it first"
    )


def _read_zip(file: OpenFile) -> Saved:
    try:
        with zipfile.ZipFile(Record(file, 0, file.size).stream(MAX_ZIP_DIRECTORY, "its zip directory")) as archive:
            entries = {entry.filename: entry for entry in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        raise Damaged("it is cut short, or its zip directory is broken") from None
    folder = _zip_folder(list(entries))

    records: dict[str, Record] = {}

    def record(name: str) -> Record:
        if name not in records:
            if folder + name not in entries:
                raise Damaged(f"its archive lacks {name!r}")
            records[name] = _zip_record(file, entries[folder + name])
        return records[name]

    def stream(name: str) -> IO[bytes]:
        if record(name).size > MAX_BYTES:
            raise TooLarge(f"its {name} takes over {MAX_BYTES:,} bytes")
        return record(name).stream(2 * MAX_BYTES, name)

    order = stream("byteorder").read(7) if folder + "byteorder" in entries else b"little"
    if order not in (b"little", b"big"):
        raise Damaged(f"its byte order is {order!r}")

    def resolve(reference: Reference) -> Storage | None:
        match reference.key:
            case ("storage", storage_class, str(key), _, count):
                return _storage(record(f"data/{key}"), storage_class, 0, count, order == b"big")
        return None

    return Saved(PickleReader().load(stream("data.pkl")), resolve)


def _zip_folder(names: list[str]) -> str:
    """The zip folder that holds data.pkl. PyTorch names it after the file, and re-zipping may move it."""
    ends = {name.partition("/")[2] for name in names}
    if "constants.pkl" in ends:
        raise ModelError(
            "it is a TorchScript program, and resrun runs no code from a file. Export its weights in PyTorch with "
            "torch.save(torch.jit.load(path).state_dict(), 'weights.pth')"
        )
    if "archive_format" in ends or "serialized_exported_program.json" in names:
        raise ModelError(
            "it is a torch.export program, and resrun runs no code from a file. Export its weights in PyTorch with "
            "torch.save(torch.export.load(path).state_dict, 'weights.pth')"
        )
    folders = [name.removesuffix("data.pkl") for name in names if name.rpartition("/")[2] == "data.pkl"]
    if len(folders) != 1:
        raise _not_a_checkpoint("zip", names)
    return folders[0]


def _zip_record(file: OpenFile, entry: zipfile.ZipInfo) -> Record:
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ModelError("its archive is encrypted, or compressed with a method other than deflate. Zip it again")
    signature, *lengths = LOCAL_HEADER.unpack(file.read(entry.header_offset, LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise Damaged(f"{entry.filename!r} is not where its zip directory says")
    return Record(
        file,
        entry.header_offset + LOCAL_HEADER.size + sum(lengths),
        entry.file_size,
        entry.compress_size if entry.compress_type == zipfile.ZIP_DEFLATED else None,
        entry.CRC or None,  # torch.save can be told to compute none
    )


def _counted_record(file: OpenFile, start: int, storage_class: object) -> Record:
    """A storage in the two older formats: the number of its items, then the items, always little-endian."""
    count = int.from_bytes(file.read(start, 8), "little")
    return Record(file, start + 8, count * _item_type(storage_class)[1])


def _read_pickles(file: OpenFile) -> Saved:
    stream, reader = Record(file, 0, file.size).stream(MAX_BYTES, "its pickle"), PickleReader()
    _magic, _version, _system, root, keys = (reader.load(stream) for _ in range(5))
    classes = {}
    for reference in reader.references:
        match reference.key:
            case ("storage", storage_class, str(key), *_):
                classes[key] = storage_class
    if not (isinstance(keys, list) and all(isinstance(key, str) and key in classes for key in keys)):
        raise Damaged("its list of storages is broken")
    records, position = {}, stream.tell()
    for key in keys:
        records[key] = _counted_record(file, position, classes[key])
        position = records[key].start + records[key].size

    def resolve(reference: Reference) -> Storage | None:
        match reference.key:
            case ("storage", storage_class, str(key), _, count, view) if key in records:
                if _storage(records[key], storage_class, 0, count).size != records[key].size:
                    raise Damaged("a storage is smaller than its data")
                _, offset, count = view if isinstance(view, tuple) and len(view) == 3 else (key, 0, count)
                return _storage(records[key], storage_class, offset, count)
        return None

    return Saved(root, resolve)


def _read_tar(file: OpenFile) -> Saved:
    try:
        headers = Record(file, 0, file.size).stream(_MAX_TAR_HEADERS, "its tar directory")
        with tarfile.open(fileobj=headers, mode="r:") as archive:
            members = {entry.name: Record(file, entry.offset_data, entry.size) for entry in islice(archive, 4)}
    except (tarfile.TarError, ValueError, OverflowError, LookupError, RecursionError):
        raise Damaged("it is cut short, or its tar directory is broken") from None
    if not members.keys() >= {"storages", "tensors", "pickle"}:
        if "sys_info" in members:  # which comes first
            raise Damaged("it is cut short, or its tar directory is broken")
        raise _not_a_checkpoint("tar", list(members))
    reader = PickleReader()
    tensors = _tar_tensors(members["tensors"], reader, _tar_storages(members["storages"], reader))

    def resolve(reference: Reference) -> Call | None:
        return tensors.get(str(reference.key)) if isinstance(reference.key, str | int) else None

    return Saved(reader.load(members["pickle"].stream(MAX_BYTES, "its pickle")), resolve)


def _count(value: object) -> range:
    if not isinstance(value, int):
        raise Damaged("it does not say how many tensors it has")
    return range(value)


def _tar_storages(member: Record, reader: PickleReader) -> dict[int, Storage]:
    stream, storages, classes = member.stream(MAX_BYTES, "its list of storages"), {}, {}
    for _ in _count(reader.load(stream)):
        match reader.load(stream):
            case (int(key), _, storage_class):
                record = _counted_record(member.file, member.start + stream.tell(), storage_class)
                storages[key] = Storage(record, 0, record.size, _item_type(storage_class)[0])
                classes[key] = storage_class
                stream.seek(record.start + record.size - member.start)
            case _:
                raise Damaged("its list of storages is broken")
    for view in views if isinstance(views := reader.load(stream), list) else ():
        match view:
            case (int(key), int(whole), offset, count) if whole in classes:
                storages[key] = _storage(storages[whole].record, classes[whole], offset, count)
    return storages


def _tar_tensors(member: Record, reader: PickleReader, storages: dict[int, Storage]) -> dict[str, Call]:
    """The tar format's tensors, each as the `_rebuild_tensor` call that later formats would hold."""
    stream, tensors = member.stream(MAX_BYTES, "its list of tensors"), {}
    for _ in _count(reader.load(stream)):
        header, axes = reader.load(stream), int.from_bytes(stream.read(8)[:4], "little")  # the other four are junk
        fields = stream.read(16 * min(axes, MAX_AXES) + 8)  # the shape, the strides and the offset
        match header:
            case (int(key), storage, _) if len(fields) == 16 * axes + 8:
                *sizes, offset = struct.unpack(f"<{2 * axes + 1}q", fields)
                source = storages.get(storage) if isinstance(storage, int) else None
                arguments = source, offset, tuple(sizes[:axes]), tuple(sizes[axes:])
                tensors[str(key)] = Call(Global("torch._utils._rebuild_tensor"), arguments)
            case _:
                raise Damaged("its list of tensors is broken")
    return tensors
