"""Check the kernels on an emulated Arm CPU: python3 scripts/tools/arm_check.py [options] [pytest's options and paths]

It needs Debian 12 on x86-64, with qemu-user. An aarch64 Python and the wheels are
unpacked in a cache folder, and nothing is installed on the host. Emulation shows neither Arm's speed nor its
weaker memory ordering. Kernels are compiled under emulation too, which takes minutes whenever they have changed.
"""

import argparse
import json
import os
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

import environment

TOOLS = {
    "qemu-aarch64": "qemu-user",
    "apt-get": "apt",
    "dpkg-deb": "dpkg",
}
PYTHON_VERSION = "3.11"
PACKAGES = [f"python{PYTHON_VERSION}", "libstdc++6"]
PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37))]  # to glibc 2.36

ARMV8_0 = "fp asimd aes pmull sha1 sha2 crc32 cpuid"
ARMV8_2 = f"{ARMV8_0} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
# By LLVM's name: qemu's, the part number, the features that Linux lists, and how int8 and bfloat16 should multiply.
CPUS = {
    "neoverse-v1": ("max,sve=off,sme=off,pauth=off", 0xD40, f"{ARMV8_2} i8mm bf16", "i8mm", "bfdot"),
    "neoverse-n1": ("neoverse-n1", 0xD0C, ARMV8_2, "sdot", "portable"),
    "cortex-a72": ("cortex-a72", 0xD08, ARMV8_0, "portable", "portable"),
}

CHECKS = "classify", "tests"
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
    "isa": isa.name, "dot": isa.dot, "bfloat16_dot": isa.bfloat16_dot,
}))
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
    emulated, part, features, *_ = CPUS[cpu]
    (view / "proc/cpuinfo").write_text(
        f"processor\t: 0\nFeatures\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x0\nCPU part\t: {part:#x}\nCPU revision\t: 0\n\n"
    )
    for name in "lib", "usr":
        if not (view / name).is_symlink():
            (view / name).symlink_to(Path("..", debian.name, name))

    # -0 makes this wrapper sys.executable, so the compiler's child process is emulated too, without binfmt_misc.
    python = view / "python"
    qemu = ["qemu-aarch64", "-cpu", emulated, "-L", view, "-0", python, debian / f"usr/bin/python{PYTHON_VERSION}"]
    home = shlex.quote(str(debian / "usr"))
    python.write_text(f'#!/bin/sh\nPYTHONHOME={home} exec {shlex.join(map(str, qemu))} "$@"\n')
    python.chmod(0o755)
    return python


def describe(python: Path, cache: Path, cpu: str) -> None:
    """Print what is emulated, and check what resrun makes of it."""
    guest = json.loads(output(python, "-c", DESCRIBE))
    print(output("qemu-aarch64", "--version").decode().splitlines()[0])
    print("Python {python}, LLVM {llvm}, {triple}, CPU {cpu}, record {isa}, {dot}, {bfloat16_dot}".format(**guest))
    print("Features:", *guest["features"])
    print("Wheels:", *sorted(found.stem for found in cache.glob("wheels-aarch64/*.dist-info")))
    if [guest[key] for key in ("cpu", "isa", "dot", "bfloat16_dot")] != (expected := [cpu, "neon", *CPUS[cpu][-2:]]):
        raise Failure(f"resrun should have found {', '.join(expected)}")


def check_classification(python: Path) -> None:
    photo = (environment.sample_photos() / PHOTO).resolve()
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
    add("--cpu", choices=CPUS, default="neoverse-v1", help="default: %(default)s")
    add("--only", choices=CHECKS, action="append", help="run just this check; may be repeated")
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
    for name in "RESRUN_ISA", "RESRUN_DOT", "RESRUN_BFLOAT16", "PYTHONDONTWRITEBYTECODE":
        os.environ.pop(name, None)  # each CPU must choose its own record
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
        describe(python, cache, options.cpu)
    steps = {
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
