"""The shape of the source and of the binaries."""

import re
import subprocess

import pytest
from conftest import BUILD, ROOT, SANITIZED

# What each part may include, beside itself and all that those may.
USES = {
    "base": [],
    "quant": ["base"],
    "image": ["base"],
    "format": ["quant"],
    "graph": ["quant"],
    "backends": ["graph"],
    "hub": ["format"],
    "recipe": ["format"],
    "tokenizer": ["format"],
    "grammar": ["tokenizer"],
    "jinja": ["tokenizer"],
    "chat": ["jinja"],
    "sample": ["grammar"],
    "model": ["graph", "image", "recipe", "tokenizer"],
    "export": ["model"],
    "run": ["model"],
    "vision": ["run"],
    "train": ["export", "run"],
    "generate": ["chat", "sample", "vision"],
    "serve": ["generate"],
    "study": ["chat", "train", "vision"],
    "cmd": ["chat", "hub", "serve", "study", "train"],
}


def below(part):
    return {part}.union(*map(below, USES[part]))


def part_of(path):
    top, inner, *rest = path.resolve().relative_to(ROOT).parts
    return top if top != "lib" else inner if rest else "base"


def test_includes_point_one_way():
    wrong, seen = [], 0
    for path in (p for top in ["lib", "cmd", "backends"] for p in (ROOT / top).rglob("*.[ch]*")):
        for name in re.findall(r'^#include "(.+?)"', path.read_text(), re.M):
            places = [folder / name for folder in [path.parent, ROOT / "lib", ROOT / "cmd", ROOT]]
            for header in [place for place in places if place.exists()][:1]:
                seen += 1
                if part_of(header) not in below(part_of(path)):
                    wrong.append(f"{path.relative_to(ROOT)} includes {name}")
    assert seen > 500 and not wrong


def test_a_context_is_opaque_outside_its_folder():
    inside = re.compile(
        r'^#include "run/(context_internal|cache|executor|pass|state_scrub)\.h"', re.M
    )
    knowing = [
        path
        for top in ["lib", "cmd", "backends"]
        for path in (ROOT / top).rglob("*.[ch]")
        if inside.search(path.read_text())
    ]
    assert {path.parent for path in knowing} == {ROOT / "lib/run"}


def test_a_tool_includes_only_its_own_headers_and_the_common_ones():
    for path in (ROOT / "cmd").glob("*/*.[ch]"):
        for folder in re.findall(r'^#include "(?:cmd/)?([\w-]+)/', path.read_text(), re.M):
            shared = folder in ("cli", "common", "harness") or (ROOT / "lib" / folder).is_dir()
            assert shared or folder == path.parent.name, path


# What compiles for macOS, so that no build objects, but fails there or means something else.
NOT_PORTABLE = [
    r'"/(proc|sys)\b',
    r'"/dev/(?!(null|stdin|stdout)\b)',
    r'\.so[."]',
    r"\b(dlopen|sem_\w+|fsync|fdatasync|madvise|pthread_create|pthread_cond_timedwait)\(",
    r"\b(si_code|ru_maxrss|__linux__|__GLIBC__)\b",
]


def test_only_the_systems_own_files_know_the_system():
    pattern = re.compile("|".join(NOT_PORTABLE))
    knowing = {
        str(path.relative_to(ROOT))
        for top in ["lib", "cmd", "backends"]
        for path in (ROOT / top).rglob("*.[ch]")
        if pattern.search(re.sub(r"(?<!\S)/\*.*?\*/", "", path.read_text(), flags=re.S))
    }
    assert knowing == {
        "lib/base/os_linux.c",
        "lib/base/os_posix.c",
        "lib/base/thread.c",
        "backends/cuda/card.c",  # CUDA is built on Linux alone
    }


@pytest.mark.parametrize("tool", ["tokenize", "gguf"])
def test_the_small_tools_link_no_back_end(tool, tmp_path):
    program, stripped = BUILD / f"quern-{tool}", tmp_path / "stripped"
    symbols = subprocess.run(["nm", program], capture_output=True, text=True, check=True).stdout
    assert "qn_gguf_open" in symbols and not re.search("backend|qn_cpu|vulkan|cuda", symbols)
    subprocess.run(["strip", "-o", stripped, program], check=True)
    assert SANITIZED or stripped.stat().st_size < 2_000_000


@pytest.mark.parametrize(
    "tool", ["convert", "embed", "gguf", "imatrix", "ops", "perplexity", "quantize", "tokenize"]
)
def test_a_tool_that_reads_no_picture_loads_no_decoder(tool):
    command = ["readelf", "--dynamic", BUILD / f"quern-{tool}"]
    needed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed and not re.search("lib(jpeg|png|webp|exif)", needed)
