"""scripts/package, and the tools and the example as a user gets them from it."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, ROOT, SANITIZED, need_program, quern

pytestmark = pytest.mark.skipif(SANITIZED, reason="a package holds a plain build")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture(scope="module")
def package():
    need_program("dpkg-shlibdeps")
    path = run(ROOT / "scripts/package", env=os.environ | {"QUERN_BUILD": str(BUILD)})
    yield path.strip()
    os.unlink(path.strip())


@pytest.fixture(scope="module")
def home(package):
    """Outside the checkout and open to all, with the package under usr/ and a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        run("dpkg-deb", "--extract", package, folder)
        os.chmod(folder, 0o777)
        Checkpoint().save(Path(folder) / "checkpoint")
        yield Path(folder)


def test_it_names_its_libraries_and_holds_only_plain_files_of_root(package):
    needed = run("dpkg-deb", "--field", package, "Depends").decode()
    assert "libjansson4" in needed and "vulkan" not in needed and "cuda" not in needed
    entries = [
        line.split() for line in run("dpkg-deb", "--contents", package).decode().splitlines()
    ]
    assert {mode for mode, *_ in entries} == {"drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--"}
    assert {owner for _, owner, *_ in entries} == {"root/root"}
    assert {entry[-1] for entry in entries} >= {
        "./usr/include/quern.h",
        "./usr/share/man/man1/quern-bench.1.gz",
        "./usr/share/zsh/vendor-completions/_quern-bench",
    }


def test_an_ordinary_user_converts_quantizes_and_generates(home):
    user = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}
    generate = "-m small.gguf -p mill -n 8 -s 1"
    script = "quern-convert checkpoint -o full.gguf && quern-quantize -q full.gguf small.gguf Q8_0"
    env = {"PATH": str(home / "usr/bin")}
    text = run("/bin/sh", "-c", f"{script} && quern-generate {generate}", cwd=home, env=env, **user)
    assert text and text == quern("generate", *generate.split(), cwd=home).stdout


def test_the_example_builds_with_pkg_config_and_agrees_with_generate(home):
    (description,) = home.rglob("quern.pc")
    env = os.environ | {"PKG_CONFIG_PATH": str(description.parent)}
    moved = f"--define-variable=prefix={home}/usr"
    flags = shlex.split(run("pkg-config", moved, "--cflags", "--libs", "quern", env=env).decode())
    source = home / "usr/share/doc/quern/examples/continue.c"
    run("cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", source, *flags, cwd=home)
    expected = quern("generate", "-m", home / "checkpoint", "-p", "mill", "-n", 32, "--temp", 0)
    text = run("./a.out", "checkpoint", "mill", cwd=home)
    assert text and text.decode(errors="ignore") == expected.stdout.decode().replace("\ufffd", "")
