"""Check the kernels on an emulated Arm CPU: python3 scripts/arm_check.py [options] [pytest's options and paths]

It needs Debian 12 on x86-64, with qemu-user and binutils-aarch64-linux-gnu. An aarch64 Python and the wheels are
unpacked in a cache folder, and nothing is installed on the host. Emulation shows neither Arm's speed nor its
weaker memory ordering.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import demo
import environment

TOOLS = {
    "qemu-aarch64": "qemu-user",
    "aarch64-linux-gnu-objdump": "binutils-aarch64-linux-gnu",
    "apt-get": "apt",
    "dpkg-deb": "dpkg",
}
PYTHON_VERSION = "3.11"
PACKAGES = [f"python{PYTHON_VERSION}", "libstdc++6"]
PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37))]  # to glibc 2.36

ARMV8_0 = "fp asimd aes pmull sha1 sha2 crc32 cpuid"
ARMV8_2 = f"{ARMV8_0} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
# By the name that qemu and LLVM share: the part number and the features that Linux lists.
CPUS = {
    "neoverse-n1": (0xD0C, ARMV8_2),
    "cortex-a76": (0xD0B, ARMV8_2),
    "cortex-a72": (0xD08, ARMV8_0),
    "cortex-a53": (0xD03, ARMV8_0),
}

CHECKS = "code", "classify", "tests"
NEON_TESTS = "not avx512 and not avx2 and not generic"  # keeps the tests that take no record
MODEL, PHOTO, LABEL = "resnet18", "coffee.png", "espresso"
TOLERANCE = 1e-4  # of each class's own probability

DESCRIBE = """
import json, platform, llvmlite.binding as llvm
from resrun.kernels.isa import current_isa, host_features
isa = current_isa()
print(json.dumps({
    "python": platform.python_version(), "llvm": ".".join(map(str, llvm.llvm_version_info)),
    "triple": llvm.get_process_triple(), "cpu": llvm.get_host_cpu_name(), "features": host_features(),
    "isa": isa.name, "tile": isa.tile_rows * isa.tile_vectors,
}))
"""
OBJECT_CODE = """
import sys
from resrun.kernels import isa, library
sys.stdout.buffer.write(library._object_code(sys.argv[1], isa.current_isa()))
"""


class Failure(Exception):
    pass


def output(*command: object, **options) -> bytes:
    child = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, cwd=environment.ROOT, **options)
    if child.returncode:
        raise Failure(f"{command[0]} exited with status {child.returncode}")
    return child.stdout


def build_once(folder: Path, recipe: list[str], build: Callable[[Path, list[str]], None]) -> None:
    """The stamp is written last, so that an interrupted build starts again."""
    stamp = folder / "recipe.json"
    if not stamp.exists() or json.loads(stamp.read_text()) != recipe:
        print(f"Making {folder} ...")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build(folder, recipe)
        stamp.write_text(json.dumps(recipe))


def unpack_debian(folder: Path, packages: list[str]) -> None:
    """Uses the host's package sources with a state of its own, so that the host's apt and dpkg stay as they are."""
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        for part in "lists", "archives":
            (state / part / "partial").mkdir(parents=True)
        (state / "status").touch()
        (state / "apt.conf").write_text(
            "#clear APT::Update;\n#clear DPkg;\n"  # the host's hooks act on the host's files
            '#clear APT::Architectures;\nAPT::Architecture "arm64";\nAPT::Architectures { "arm64"; };\n'
            f'Dir::State "{state}";\nDir::State::status "{state}/status";\nDir::Cache "{state}";\n'
        )
        state.chmod(0o755)  # root's apt downloads as another user
        apt = "apt-get", "-qq", "--config-file", state / "apt.conf"
        output(*apt, "update", "--error-on=any")
        output(*apt, "install", "--download-only", "--no-install-recommends", *packages)
        for package in sorted(state.glob("archives/*.deb")):
            output("dpkg-deb", "--extract", package, folder)
    # Bytecode is portable, and the host writes it far faster. A host Python of another version only wastes a moment.
    output(sys.executable, "-m", "compileall", "-qq", folder / f"usr/lib/python{PYTHON_VERSION}")


def unpack_wheels(folder: Path, requirements: list[str]) -> None:
    target = ["--target", folder, "--python-version", PYTHON_VERSION, *(f"--platform={tag}" for tag in PLATFORMS)]
    environment.pip("install", "--only-binary=:all:", "--no-warn-conflicts", *target, *requirements)


def set_up(cache: Path, cpu: str) -> Path:
    """An executable that behaves as an aarch64 Python with the project's dependencies."""
    environment.prepare()
    project = tomllib.loads((environment.ROOT / "pyproject.toml").read_text())["project"]
    debian, wheels, view = cache / "debian-arm64", cache / "wheels-aarch64", cache / cpu
    build_once(debian, PACKAGES, unpack_debian)
    build_once(wheels, project["dependencies"] + ["pytest"], unpack_wheels)
    site = debian / "usr/lib/python3/dist-packages"
    site.mkdir(parents=True, exist_ok=True)
    (site / "wheels.pth").write_text(f"{wheels}\n")

    # qemu looks for every absolute path in this folder first. LLVM names the CPU from /proc/cpuinfo, and given the
    # host's it would compile for a generic CPU with no features.
    (view / "proc").mkdir(parents=True, exist_ok=True)
    part, features = CPUS[cpu]
    (view / "proc/cpuinfo").write_text(
        f"processor\t: 0\nFeatures\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x0\nCPU part\t: {part:#x}\nCPU revision\t: 0\n\n"
    )
    for name in "lib", "usr":
        if not (view / name).is_symlink():
            (view / name).symlink_to(Path("..", debian.name, name))

    # -0 makes this wrapper sys.executable, so the compiler's child process is emulated too, without binfmt_misc.
    python = view / "python"
    qemu = ["qemu-aarch64", "-cpu", cpu, "-L", view, "-0", python, debian / f"usr/bin/python{PYTHON_VERSION}"]
    home = shlex.quote(str(debian / "usr"))
    python.write_text(f'#!/bin/sh\nPYTHONHOME={home} exec {shlex.join(map(str, qemu))} "$@"\n')
    python.chmod(0o755)
    return python


def describe(python: Path, cache: Path, cpu: str) -> int:
    """Print what is emulated, and return the number of vectors in the register tile."""
    guest = json.loads(output(python, "-c", DESCRIBE))
    print(output("qemu-aarch64", "--version").decode().splitlines()[0])
    print("Python {python}, LLVM {llvm}, {triple}, CPU {cpu}, record {isa}".format(**guest))
    print("Features:", *guest["features"])
    print("Wheels:", *sorted(found.stem for found in cache.glob("wheels-aarch64/*.dist-info")))
    if (guest["cpu"], guest["isa"]) != (cpu, "neon"):
        raise Failure(f"resrun should have found {cpu} and chosen neon")
    return guest["tile"]


class Loop(NamedTuple):
    address: int
    body: list[str]

    def count(self, pattern: str) -> int:
        return sum(re.match(pattern, instruction) is not None for instruction in self.body)


VECTOR_FMA = r"fmla\s+v\d+\.4s"
VECTOR_STACK = r"(ld|st)\w+\s+[{qdsvz]\w+.*\[sp\b"
INTEGER_STACK = r"(ld|st)\w+\s+[xw]\w+.*\[sp\b"


def straight_loops(code: dict[int, str]) -> Iterator[Loop]:
    """Runs of instructions whose only branch is the last, back to the first."""
    previous_branch = -1
    for address, instruction in code.items():
        if re.match(r"(b|b\.\w+|br|cbn?z|tbn?z|ret)(\s|$)", instruction):
            target = re.search(r"\b([0-9a-f]+) <", instruction)
            if target and previous_branch < (start := int(target[1], 16)) <= address:
                yield Loop(start, [code[at] for at in range(start, address + 4, 4)])
            previous_branch = address


def disassemble(path: Path) -> dict[str, dict[int, str]]:
    """Each kernel's instructions, by address. The listing is kept beside the object."""
    listing = output("aarch64-linux-gnu-objdump", "--disassemble", "--no-show-raw-insn", path).decode()
    path.with_suffix(".s").write_text(listing)
    functions = dict(re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)*)", listing, re.MULTILINE))
    kernels = {}
    for name, body in functions.items():
        if name.startswith("resrun_"):
            # The exported symbol only calls a function that Numba has named.
            body += "".join(functions.get(callee, "") for callee in re.findall(r"\tbl\t\w+ <(_Z.*)>", body))
            kernels[name] = {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t(.*)", body, re.MULTILINE)}
    return kernels


def check_code(objects: list[Path], tile: int) -> None:
    """A spill is reported and does not fail the check, as it costs only time."""
    kernels = {name: code for path in objects for name, code in disassemble(path).items()}
    print("Listings:", *(path.with_suffix(".s") for path in objects))
    print(f"Inner loops with {tile} or more vector fmla. The last two columns count loads and stores on the stack.")
    row = "{:28}{:>8}{:>14}{:>9}{:>8}{:>9}".format
    print(row("kernel", "address", "instructions", "fmla.4s", "vector", "integer"))
    products = {}
    for name, code in kernels.items():
        products[name] = [loop for loop in straight_loops(code) if loop.count(VECTOR_FMA) >= tile]
        for loop in products[name]:
            counts = map(loop.count, (VECTOR_FMA, VECTOR_STACK, INTEGER_STACK))
            print(row(name, f"{loop.address:x}", len(loop.body), *counts))
    if not products.get("resrun_ConvArgs"):
        raise Failure(f"no inner loop of the convolution has a vector fmla for each of the tile's {tile} sums")
    main = max(products["resrun_ConvArgs"], key=lambda loop: loop.count(VECTOR_FMA))
    spills = main.count(VECTOR_STACK) + main.count(INTEGER_STACK)
    verdict = f"SPILLS ({spills} stack accesses)" if spills else "does not spill"
    print(f"The convolution's main loop has {main.count(VECTOR_FMA)} vector fmla, and {verdict}.")


def check_classification(python: Path) -> None:
    photo = (demo.sample_photos() / PHOTO).resolve()
    command = "-m", "resrun", "classify", photo, "--model", MODEL, "--topk", 1000, "--format", "jsonl", "--quiet"
    command += "--threads", 2  # so that the runner's atomics are used
    # The host goes first, as it downloads the model.
    host = json.loads(output(environment.PYTHON, *command))["predictions"]
    arm = json.loads(output(python, *command, env=os.environ | {"HF_HUB_OFFLINE": "1"}))["predictions"]
    for name, best in ("host", host[0]), ("Arm", arm[0]):
        print(f"{MODEL} on {PHOTO}, {name}: {best['label']}, {best['probability']}")
    if LABEL not in arm[0]["label"] or arm[0]["index"] != host[0]["index"]:
        raise Failure(f"both labels should be {LABEL}")
    expected = {each["index"]: each["probability"] for each in host}
    errors = [abs(each["probability"] / expected[each["index"]] - 1) for each in arm]
    print(f"Largest relative difference in {len(errors)} probabilities: {max(errors):.1e}")
    if len(arm) != len(host) or not all(error <= TOLERANCE for error in errors):
        raise Failure(f"the probabilities should agree within {TOLERANCE}")


def check_tests(python: Path, arguments: list[str]) -> None:
    # pytest falls back on testpaths when it is given no path, and obeys the last -k.
    defaults = "-q", "-k", NEON_TESTS, "-o", "testpaths=tests/kernels", "-o", f"cache_dir={python.parent / 'pytest'}"
    status = environment.run(python, "-m", "pytest", *defaults, *arguments, folder=environment.ROOT)
    if status:
        raise Failure(f"pytest exited with status {status}")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--cache", type=Path, default=environment.ROOT / ".arm_cache", help="default: .arm_cache in the checkout")
    add("--cpu", choices=CPUS, default="neoverse-n1", help="default: %(default)s")
    add("--only", choices=CHECKS, action="append", help="run just this check; may be repeated")
    add(
        "--inference",
        action="store_true",
        help="compile the float32 inference kernels alone, unless a test needs others",
    )
    add("-k", help="pytest's -k, within the neon record. Without paths, the tests are those in tests/kernels")
    options, pytest_arguments = parser.parse_known_args()
    if options.k:
        pytest_arguments += ["-k", f"{NEON_TESTS} and ({options.k})"]
    if pytest_arguments and "tests" not in (options.only or CHECKS):
        parser.error(f"no tests will run, so nothing takes {shlex.join(pytest_arguments)}")
    return options, pytest_arguments


def main() -> int:
    options, pytest_arguments = parse_arguments()
    checks, cache = options.only or CHECKS, options.cache.resolve()
    if missing := [package for tool, package in TOOLS.items() if not shutil.which(tool)]:
        sys.exit(f"These Debian packages are missing: {' '.join(missing)}")
    sys.stdout.reconfigure(line_buffering=True)  # keeps these lines in order with the children's
    os.environ.pop("RESRUN_ISA", None)  # each CPU must choose its own record
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(RESRUN_CACHE=str(cache / "kernels"), PYTHONPATH=str(environment.ROOT))
    summary, failed = [], []

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        print(f"\n== {name}")
        start, result = time.monotonic(), "ok"
        try:
            yield
        except Failure as failure:
            result = f"FAILED: {failure}"
            failed.append(name)
            print(result)
        summary.append(f"{name:20}{time.monotonic() - start:7.1f} s  {result}")

    with stage("set up"):
        python = set_up(cache, options.cpu)
        tile = describe(python, cache, options.cpu)
    objects = []
    needs_training = not options.inference and set(checks) != {"classify"}
    for kernel_set in ("inference", "training", "int8") if needs_training else ("inference",):
        if not failed:
            with stage(f"compile {kernel_set}"):
                print("This takes minutes whenever resrun/kernels has changed.")
                objects.append(python.parent / f"{kernel_set}.o")
                objects[-1].write_bytes(output(python, "-c", OBJECT_CODE, kernel_set))
    steps = {
        "code": lambda: check_code(objects, tile),
        "classify": lambda: check_classification(python),
        "tests": lambda: check_tests(python, pytest_arguments),
    }
    ready = not failed
    for name in CHECKS:
        if ready and name in checks:
            with stage(name):
                steps[name]()
        else:
            summary.append(f"{name:31}not run")
    print(f"\n== Summary for {options.cpu}", *summary, sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
