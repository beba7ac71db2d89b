"""`meson install`, and a program built against what it installs."""

import json
import os
import re
import shlex
import subprocess

import pytest
from conftest import BUILD, quern

OPTIONS = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
OPTIONS = {option["name"]: option["value"] for option in OPTIONS}

PROGRAM = """
#include <quern.h>
#include <stdio.h>

int main(void) {
    QuernModel *model;
    QuernVocab *vocab;
    QuernError err;
    if (!quern_model_open(&model, "absent.gguf", NULL, &err)) return 1;
    if (!quern_vocab_open(&vocab, "absent.gguf", NULL)) return 1;
    printf("%s\\n%s\\n", quern_version(), err.message);
    return 0;
}
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    root = tmp_path_factory.mktemp("install")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", root)
    return root / OPTIONS["prefix"].lstrip("/")


def test_each_tool_comes_with_its_page_and_completions(prefix):
    assert (prefix / "bin/quern-generate").exists()
    expected = {"man/man7/quern.7"}
    for tool in os.listdir(prefix / "bin"):
        assert run(prefix / "bin" / tool, "--version").startswith(tool)
        expected |= {
            f"man/man1/{tool}.1",
            f"bash-completion/completions/{tool}",
            f"zsh/site-functions/_{tool}",
            f"fish/vendor_completions.d/{tool}.fish",
        }
    share = prefix / "share"
    assert {str(p.relative_to(share)) for p in share.rglob("*") if p.is_file()} == expected


def test_a_program_links_with_plain_pkg_config(prefix, tmp_path):
    (description,) = prefix.rglob("quern.pc")
    moved = description.read_text().replace(f"prefix={OPTIONS['prefix']}", f"prefix={prefix}", 1)
    (tmp_path / "quern.pc").write_text(moved)
    (tmp_path / "main.c").write_text(PROGRAM)
    env = {**os.environ, "PKG_CONFIG_PATH": str(tmp_path)}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "quern", env=env))
    assert not re.search("-l(jpeg|png|webp|exif|curl|hwloc|nettle)", " ".join(flags))
    public = re.findall(r" T (quern_\w+)", run("nm", next(prefix.rglob("libquern.a"))))
    assert len(public) > 20
    flags[:0] = [f"-Wl,-u,{name}" for name in public]  # as if the program called them all
    if OPTIONS["b_sanitize"] != "none":
        flags.append(f"-fsanitize={OPTIONS['b_sanitize']}")
    run(
        "cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c", *flags, cwd=tmp_path
    )
    version, message = run("./a.out", cwd=tmp_path).splitlines()
    assert quern("generate", "--version").stdout.decode().split()[1] == version
    assert message.startswith("absent.gguf: ")
