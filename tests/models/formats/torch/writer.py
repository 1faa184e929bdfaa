"""Writes checkpoints as torch.save does, without PyTorch. tests/pytorch checks that PyTorch reads them."""

import io
import pickle
import struct
import tarfile
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

CLASSES = {"float32": "Float", "float64": "Double", "float16": "Half", "bfloat16": "BFloat16", "int64": "Long"}


@dataclass
class Name:
    """Pickles as a class or function, which need not exist."""

    name: str

    def __call__(self, *arguments, state=None):
        return Made(self, arguments, state)


@dataclass
class Made:
    function: Name
    arguments: tuple
    state: Any = None


@dataclass
class Tensor:
    """Any view of a flat array, possible or not."""

    storage: np.ndarray
    offset: Any
    shape: Any
    strides: Any

    @classmethod
    def of(cls, array):
        return cls(array.ravel().copy(), 0, array.shape, tuple(step // array.itemsize for step in array.copy().strides))


@dataclass
class _Outside:
    key: Any


def storage_class(storage):
    return Name(f"torch.{CLASSES[storage.dtype.name]}Storage")


class Pickler(pickle._Pickler):
    def __init__(self, file, layout, protocol=2):
        super().__init__(file, protocol)
        self.layout, self.storages, self.tensors = layout, {}, []

    def persistent_id(self, value):
        return value.key if isinstance(value, _Outside) else None

    def save(self, value, save_persistent_id=True):
        if isinstance(value, Name):
            self.write(pickle.GLOBAL + "{0}\n{2}\n".format(*value.name.rpartition(".")).encode())
        elif isinstance(value, Made):
            self.save_reduce(value.function, value.arguments, value.state)
        elif isinstance(value, np.ndarray | Tensor):
            self.save(self._tensor(value if isinstance(value, Tensor) else Tensor.of(value)))
        else:
            super().save(value, save_persistent_id)

    def _tensor(self, tensor):
        storage = tensor.storage
        key = next((key for key, known in self.storages.items() if known is storage), len(self.storages))
        self.storages[key] = storage
        if self.layout == "tar":
            self.tensors.append((key, tensor))
            return _Outside(str(10_000 + len(self.tensors)))
        reference = "storage", storage_class(storage), str(key), "cuda:0", storage.size
        source = _Outside(reference if self.layout == "zip" else (*reference, None))
        hooks = Name("collections.OrderedDict")()
        return Name("torch._utils._rebuild_tensor_v2")(
            source, tensor.offset, tensor.shape, tensor.strides, False, hooks
        )


def pickled(value, layout="zip", protocol=2):
    pickler = Pickler(file := io.BytesIO(), layout, protocol)
    pickler.dump(value)
    return file.getvalue(), pickler


def zipped(records, compression=zipfile.ZIP_STORED, folder="archive/"):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, contents in records.items():
            archive.writestr(zipfile.ZipInfo(folder + name), contents, compression, 1)
    return file.getvalue()


def zip_records(value, byteorder="little", protocol=2):
    data, pickler = pickled(value, "zip", protocol)
    storages = {
        f"data/{key}": (storage.byteswap() if byteorder == "big" else storage).tobytes()
        for key, storage in pickler.storages.items()
    }
    return {"data.pkl": data, "byteorder": byteorder.encode(), **storages, "version": b"3\n"}


def zip_format(value):
    return zipped(zip_records(value))


def deflated_format(value):
    return zipped(zip_records(value), zipfile.ZIP_DEFLATED)


def counted(storage):
    return struct.pack("<q", storage.size) + storage.tobytes()


def legacy_format(value, protocol=2):
    data, pickler = pickled(value, "legacy", protocol)
    header = b"".join(pickle.dumps(item, protocol) for item in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    keys = sorted(map(str, pickler.storages))
    return header + data + pickle.dumps(keys, protocol) + b"".join(counted(pickler.storages[int(key)]) for key in keys)


def tarred(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, contents in members.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(contents), 0.5  # a fraction needs a PAX header, as the real files have
            archive.addfile(entry, io.BytesIO(contents))
    return file.getvalue()


def tar_format(value):
    data, pickler = pickled(value, "tar")
    storages, tensors = [pickle.dumps(len(pickler.storages), 2)], [pickle.dumps(len(pickler.tensors), 2)]
    for key, storage in pickler.storages.items():
        storages += pickled((key, "cpu", storage_class(storage)))[0], counted(storage)
    for key, (storage, tensor) in enumerate(pickler.tensors, 10_001):
        sizes = len(tensor.shape), *tensor.shape, *tensor.strides, tensor.offset
        tensors += pickled((key, storage, Name("torch.FloatTensor")))[0], struct.pack(f"<{len(sizes)}q", *sizes)
    storages.append(pickle.dumps([], 2))
    members = {"sys_info": pickle.dumps({}, 2), "pickle": data}
    return tarred(members | {"tensors": b"".join(tensors), "storages": b"".join(storages)})


FORMATS = {"zip": zip_format, "deflated": deflated_format, "legacy": legacy_format, "tar": tar_format}
