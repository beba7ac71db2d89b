"""-hf and vision files, against a stand-in for the hub."""

import json
import os
import subprocess
from http.client import HTTPConnection

import pictures
import pytest
import test_hub
from conftest import BUILD, quern
from hub_server import UNSET
from serving import need_server
from test_hub import contents
from towers import Seeing

hub = test_hub.hub

needs_images = pytest.mark.skipif(
    "QN_HAVE_IMAGES 0" in (BUILD / "config.h").read_text(), reason="a build without images"
)
ASK = ["-p", "the mill", "-n", 8, "--temp", 0, "-t", 1]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("files")
    folder, text, tower = Seeing().save(scratch / "model"), scratch / "m.gguf", scratch / "mm.gguf"
    quern("convert", folder, "-o", text)
    quern("convert", folder, "-o", tower, "--mmproj")
    return folder, text, tower, pictures.save(scratch / "a.png", 90, 40)


def downloaded(hub):
    return [name for name, _ in hub.downloads]


@needs_images
def test_the_vision_file_comes_only_for_a_picture(hub, files):
    _, text, tower, picture = files
    hub.files = {"m-Q8_0.gguf": text.read_bytes(), "mmproj-m-f16.gguf": tower.read_bytes()}
    flags = ["-hf", "org/model", *ASK]
    hub.fetch()
    hub.run(*flags, tool="generate")
    flags += ["--image", picture]
    hub.run(*flags, "--no-mmproj", tool="generate", status=1)
    assert b"-mm" in hub.run(*flags, "--offline", tool="generate", status=1).stderr
    expected = hub.run(*flags, "-mm", tower, tool="generate").stdout
    assert downloaded(hub) == ["m-Q8_0.gguf"]

    assert hub.run(*flags, tool="generate").stdout == expected
    assert downloaded(hub) == list(hub.files)
    hub.steps.clear()
    assert hub.run(*flags, "--offline", tool="generate").stdout == expected and not hub.steps
    hub.code = 500
    assert hub.run(*flags, tool="generate").stdout == expected


@needs_images
@pytest.mark.parametrize("flags", [[], ["--no-mmproj"]])
def test_the_server_fetches_it_as_it_starts(hub, files, flags):
    _, text, tower, _ = files
    hub.files = {"m-Q8_0.gguf": text.read_bytes(), "mmproj-m-f16.gguf": tower.read_bytes()}
    env = UNSET | {"HF_HOME": str(hub.home), "HF_ENDPOINT": hub.site.url, "no_proxy": "*"}
    command = [need_server(), "-hf", "org/model", "--port", "0", "-t", "1", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | env) as server:
        try:
            client = HTTPConnection("127.0.0.1", json.loads(server.stdout.readline())["port"])
            client.request("GET", "/props")
            assert json.load(client.getresponse())["modalities"]["vision"] == (not flags)
            client.close()
        finally:
            server.terminate()
    assert downloaded(hub) == list(hub.files)[: 1 if flags else 2]


@needs_images
def test_a_checkpoint_brings_its_processor_and_template(hub, files):
    folder, _, _, picture = files
    hub.files = contents(folder)
    settings = json.loads(hub.files["tokenizer_config.json"])
    template = {"chat_template": settings.pop("chat_template")}
    hub.files["chat_template.json"] = json.dumps(template).encode()
    hub.files["tokenizer_config.json"] = json.dumps(settings).encode()
    flags = [*ASK, "--image", picture]
    expected = quern("generate", "-m", folder, *flags).stdout
    assert hub.run("-hf", "org/model", *flags, tool="generate").stdout == expected
    assert sorted(downloaded(hub)) == sorted(hub.files)

    out = hub.home / "mmproj.gguf"
    hub.run("-hf", "org/model", "--mmproj", "-o", out, tool="convert")
    hub.run("-hf", "org/model", "--mmproj", out, "-t", 1, tool="convert-check")


@pytest.mark.parametrize(
    "model, best, others",
    [
        ("m-Q4_K_M", "mmproj-m-Q8_0", "mmproj-m-f16 mmproj-m-f32 m-Q4_K_M.imatrix"),
        ("m-f16", "mmproj-m-f16", "mmproj-m-Q8_0 mmproj-m-bf16"),
        ("m-BF16", "mmproj-BF16", "mmproj-F16 mmproj-F32"),
        ("m-UD-IQ2_XS", "mmproj-F16", "mmproj-BF16 mmproj-F32"),
        ("m.Q4_0", "m.mmproj-Q8_0", "m.mmproj-f16"),
        ("m-4b-Q4_0", "mmproj-m-4b-f16", "mmproj-m-1b-Q8_0 mmproj-m-12b-Q4_0"),
        ("m-4b-Q4_0", "mmproj-model-Q8_0", "mmproj-m-4b-f16"),
        ("Q8_0/m-Q8_0", "mmproj-F16", "other/mmproj-Q8_0"),
        ("a/m-Q8_0", "a/mmproj-F32", "mmproj-Q8_0 a/b/mmproj-Q8_0"),
        ("m-Q8_0", "mmproj/Q8_0", "mmproj/F16"),
        ("m-Q8_0", None, "other/mmproj-Q8_0 m-Q8_0.imatrix mtp-m-Q8_0"),
    ],
)
def test_the_vision_file_that_fits_best(hub, files, model, best, others):
    hub.files = {f"{name}.gguf": name.encode() for name in others.split()}
    hub.files[f"{model}.gguf"] = files[1].read_bytes()
    if best:
        hub.files[f"{best}.gguf"] = files[2].read_bytes()
    flags = ["-hf", "org/model", "--image-tiles", 1, "-r", 1, "-t", 1]
    hub.run(*flags, tool="bench", status=0 if best else 1)
    assert downloaded(hub) == [f"{name}.gguf" for name in (model, best) if name]
