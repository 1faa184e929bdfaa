"""Compiled kernels: built once for this CPU in a child process, kept on disk, and loaded without Numba."""

import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from resrun.errors import Error
from resrun.kernels.arguments import Arguments
from resrun.kernels.isa import COMPILED_ISA, InstructionSet, host_features
from resrun.kernels.sets import KERNEL_SETS, QUICK_SETS, isa_for
from resrun.system.atomic import replacing
from resrun.system.cores import request_amx, supports_amx
from resrun.system.pool import Lane

log = logging.getLogger("resrun")

RUNNER = "resrun_run"
SOURCES = Path(__file__).parent
COMPILER = sys.executable, "-P", "-m", "resrun.kernels.compiler"
COMPILER_BYTES, DEPTHWISE_COMPILER_BYTES = 240_000_000, 340_000_000  # the peak memory of one compiler process
DIGEST_BYTES = hashlib.sha256().digest_size


class Library:
    """One set of kernels in executable memory."""

    def __init__(self, code: bytes, kernel_set: str) -> None:
        self.name = kernel_set
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.runner: int = self._engine.get_function_address(RUNNER)
        self.addresses: dict[type[Arguments], int] = {
            kernel: self._engine.get_function_address(symbol_name(kernel)) for kernel in KERNEL_SETS[kernel_set]
        }
        self._engine.detach()  # never unloaded: a thread may be inside a kernel when Python exits


Request = tuple[str, InstructionSet]  # a set, and the CPU that it is for
_LOADED: dict[Request, Library] = {}


def load_library(kernel_set: str, isa: InstructionSet) -> Library:
    return load_libraries([(kernel_set, isa)], compilers=1)[0]


def load_libraries(wanted: Sequence[Request], compilers: int) -> list[Library]:
    """Load these kernel sets. Those not in the cache are compiled, by at most `compilers` processes at once."""
    keys = [(name, isa_for(name, isa)) for name, isa in wanted]
    missing = {key: pair for key, pair in zip(keys, wanted, strict=True) if key not in _LOADED}
    if any(name.endswith("amx") for name, _ in missing) and supports_amx() and not request_amx():
        raise Error("Linux denied the permission to use AMX")  # `isa.permitted` avoids this
    for key, code in zip(missing, _object_codes(list(missing.values()), compilers), strict=True):
        _LOADED[key] = Library(code, key[0])
    return [_LOADED[key] for key in keys]


def is_compiled(kernel_set: str, isa: InstructionSet) -> bool:
    return (kernel_set, isa_for(kernel_set, isa)) in _LOADED or _read(cache_file(kernel_set, isa)) is not None


def compiler_bytes(kernel_sets: Iterable[str]) -> int:
    """The memory that one compiler process needs for any of these sets."""
    return DEPTHWISE_COMPILER_BYTES if any(name.endswith("depthwise") for name in kernel_sets) else COMPILER_BYTES


def symbol_name(kernel: type[Arguments]) -> str:
    return f"resrun_{kernel.__name__}"


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"  # as LLVM's JIT linker expects
    cpu, features = llvm.get_host_cpu_name(), ",".join(host_features())
    return target.create_target_machine(cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


def cache_folder() -> Path:
    if chosen := os.environ.get("RESRUN_CACHE"):
        return Path(chosen)
    try:
        return platformdirs.user_cache_path("resrun", appauthor=False).expanduser()
    except RuntimeError:  # no home directory. Not the temporary folder, where another user could plant machine code
        return Path("/.cache/resrun")  # Docker too gives such a user the root as a home


def cache_file(kernel_set: str, isa: InstructionSet) -> Path:
    """The name hashes all that the machine code depends on, so that machines and versions can share a cache."""
    target = llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name(), host_features()
    key = hashlib.sha256(repr((target, isa_for(kernel_set, isa), _digest(SOURCES))).encode())
    return cache_folder() / f"{kernel_set}-{isa.name}-{key.hexdigest()[:20]}.kernels"


@cache
def _digest(sources: Path) -> bytes:
    return hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources.rglob("*.py")))).digest()


def _object_codes(wanted: Sequence[Request], compilers: int) -> list[bytes]:
    paths = {request: cache_file(*request) for request in wanted}
    codes = {request: code for request, path in paths.items() if (code := _read(path))}
    with ExitStack() as held:
        for request in sorted(paths.keys() - codes, key=paths.__getitem__):  # a fixed order avoids deadlock
            _lock(paths[request], held)
            codes |= {request: code} if (code := _read(paths[request])) else {}
        for request, code in _compiled([request for request in wanted if request not in codes], compilers, held):
            codes[request] = code
            _store(paths[request], code)
    return [codes[request] for request in wanted]


def _lock(path: Path, held: ExitStack) -> None:
    from filelock import FileLock

    with suppress(OSError):  # the lock only avoids duplicate work, and `_store` reports a bad folder
        path.parent.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(path.with_suffix(".lock")))


def _store(path: Path, code: bytes) -> None:
    try:
        with replacing(path) as draft:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
    except OSError as error:
        log.warning(
            "Cannot keep the kernels in %s (%s), so every run will compile them. "
            "Set RESRUN_CACHE to a writable folder.",
            path.parent,
            error.strerror,
        )


def _read(path: Path) -> bytes | None:
    """The cached machine code, or None if it is missing or fails its checksum. Damaged code would crash."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:DIGEST_BYTES], content[DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def compiler_environment(kernel_set: str, isa: InstructionSet) -> dict[str, str]:
    # The caller's Numba settings are meant for the caller's code.
    return {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | {
        COMPILED_ISA: json.dumps(asdict(isa_for(kernel_set, isa))),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONWARNINGS": "ignore",  # the caller's `error` would make Numba's warnings fatal
        "NUMBA_OPT": "0",  # Numba would optimise a helper again in each of its callers. `compiler` does it once
    }


def _compiled(waiting: list[Request], compilers: int, held: ExitStack) -> Iterator[tuple[Request, bytes]]:
    """Run the compilers, and yield each result. `held` kills those still running after Ctrl-C or a failure."""
    running, readers = dict[Future[bytes], Request](), Lane(compilers)
    while waiting or running:
        while waiting and len(running) < compilers:
            kernel_set, isa = request = waiting.pop(0)
            log.log(
                logging.DEBUG if kernel_set in QUICK_SETS else logging.INFO,
                "Compiling the %s kernels for this CPU (%s). Only the first run does this; it takes some seconds.",
                kernel_set,
                isa.name,
            )
            command, environment = [*COMPILER, kernel_set], compiler_environment(kernel_set, isa)
            child = Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
            held.callback(child.kill)
            running[readers.submit(_output, child)] = request
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            yield running.pop(future), future.result()


def _output(child: Popen[bytes]) -> bytes:
    code, errors = child.communicate()
    if status := child.returncode:
        detail = errors.decode(errors="replace").strip()[-2000:]
        raise Error(f"the kernels did not compile (status {status}); -backend=Interpreter needs none\n{detail}")
    return code
