"""Command lines as llama.cpp's users write them, run with only the program's name changed."""

import shlex
import shutil
import subprocess

import pytest
from checkpoint import Checkpoint
from conftest import quern
from encoder import Encoder
from serving import TEMPLATE, need_server

RUN = r"""
generate -no-cnv --model m.gguf -ngl 99 -c 128 -s 7 -n 8 --ignore-eos -p "Rye grows"
generate -m m.gguf -p "Mill it.\nStep 1:" -n 8 -e -ngl 33 -sm none -mg 0 --mmap
generate -m m.gguf -ngl 100 -c 64 -t 1 -n -2 -cnv
generate --no-mmap -m m.gguf --poll 1000 -t 1 --ctx-size 64 --ubatch-size 16 -fa on -n 4
generate -m m.gguf -fa --cache-type-k q8_0 --cache-type-v q8_0 --batch-size 32 -p Oats -n 4
generate -m m.gguf --jinja --single-turn -sys "You are a miller" -p Hello -n 4
generate -m m.gguf --chat-template gemma -n 4
generate -m m.gguf -r Miller: --in-prefix " " --in-suffix Baker: -n 4
generate -m m.gguf --color -f prompt.txt -i --top_k 100 --repeat_penalty 1 -r Q: -r A: -n 4
generate -m m.gguf --grammar-file yes.gbnf -p Flour? -lv 3 --log-file run.log
generate -hfr mill/rye -hff rye-Q8_0.gguf -j '{"enum": [1]}' -p Count
generate -m m.gguf -p Rye -n 4 --dry-multiplier 0.8 --xtc-probability 0.5 --mirostat 0 -l 5+1
generate -m m.gguf -p Rye -n 40 -c 32 --context-shift --keep 2 --prompt-cache cache.bin
generate -m m.gguf -p Rye -n 4 --rope-scaling yarn --rope-scale 2 --yarn-orig-ctx 256 --mlock
generate --completion-bash
speculative -m m.gguf -md m.gguf -f prompt.txt -n 8 --color on --sampling-seq k --draft-p-min 0.9
speculative -m m.gguf -md m.gguf -p Rye -n 8 -ngld 99 --draft 5 --draft-min 1 -td 1 -fa on
tokenize -m m.gguf -p "Rye, oats" --ids --no-bos --show-count --log-disable
embed --model enc.gguf -p "thin grain" -ngl 99 -c 0 --no-op-offload --verbose-prompt
embed -m enc.gguf -p 'rye<#>oats' --embd-separator '<#>' --embd-output-format json --pooling mean
perplexity --model m.gguf -f text.txt -ngl 99 -c 64 -b 32 --chunks 2
perplexity -m m.gguf -f text.txt -c 64 --kl-divergence-base new.kld
perplexity -m m.gguf -f endings.txt --hellaswag --hellaswag-tasks 1
imatrix -m m.gguf -f text.txt -c 64 --chunk 1 --output-frequency 20 --save-frequency 50 --no-ppl
imatrix --in-file old.gguf --output-format dat -o old.dat
imatrix --in-file old.gguf --show-statistics
finetune --file text.txt -ngl 999 --model m.gguf -c 64 -b 64 -ub 64 -epochs 1 -o tuned.gguf
quantize m.gguf q.gguf q4_k 2
quantize --allow-requantize --leave-output-tensor --pure m.gguf q4_k_m 2
quantize --imatrix old.gguf --tensor-type attn_v=q5_k --prune-layers 1 m.gguf q.gguf q4_k_m
gguf --split-max-tensors 8 --no-tensor-first-split m.gguf part
gguf --split --split-max-size 500M m.gguf part
convert checkpoint
convert --verbose checkpoint --outfile c.gguf --outtype bf16 --model-name Rye --use-temp-file
bench -m m.gguf -m m.gguf -p 0 -n 2,4 -r 1 -o jsonl
bench -m m.gguf -p 8 -n 2 -r 1 -fa 0,1 -mmp 0 -dio 1 --poll 1000 -ub 4 -d 0,8 -ngl 10,20
batched-bench -m m.gguf -c 64 -b 32 -ub 16 -npp 8 -ntg 2 -npl 1,2 -pps --no-mmap --direct-io
batched-bench -hfr mill/rye -hff rye-Q8_0.gguf -m rye-Q8_0.gguf -fa 1 -npp 8 -ntg 2 -npl 2
server -m m.gguf -ngl 99 -fa --ubatch-size 32 --batch-size 64 --cache-reuse 256
server --host 127.0.0.1 --model m.gguf --cont-batching --metrics --parallel 2 --ctx-size 128
server --jinja -hf mill/rye:Q8_0 --no-slots --alias rye --n-predict 64 --temp 0.8 --seed 7
server -m m.gguf --rope-freq-scale 1.0 --ui-config '{}' --swa-full --cache-ram 0 --fit off
server -m m.gguf -md m.gguf --spec-type ngram-simple --spec-draft-n-max 64
server -m enc.gguf --embedding --pooling none
""".strip().splitlines()

REFUSED = ["convert --bigendian checkpoint --outfile c.gguf", "server --models-dir ."]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrating")
    model = Checkpoint(max_position_embeddings=256)
    model.tokenizer_config["chat_template"] = TEMPLATE
    quern("convert", model.save(folder / "checkpoint"), "-o", folder / "m.gguf")
    quern("convert", Encoder().save(folder / "encoder"), "-o", folder / "enc.gguf")
    texts = {
        "prompt.txt": "The mill",
        "text.txt": "the mill grinds thin grain\n" * 20,
        "yes.gbnf": 'root ::= "yes"',
        "endings.txt": "The mill\n1\nsings.\ngrinds.\nflies.\neats.\n",
        "hub/models--mill--rye/refs/main": "a" * 40,
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    snapshot = folder / "hub/models--mill--rye/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    shutil.copy(folder / "m.gguf", snapshot / "rye-Q8_0.gguf")
    quern("imatrix", *"-m m.gguf -f text.txt -c 64 -o old.gguf".split(), cwd=folder)
    return folder


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(files / "hub"))
    return shutil.copytree(files, tmp_path / "files")


@pytest.mark.parametrize("line", RUN)
def test_a_line_runs(line, folder):
    tool, *words = shlex.split(line)
    if tool != "server":
        quern(tool, *words, stdin=b"Hello\n", cwd=folder)
        return
    command = [need_server(), *words, "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as server:
        address = server.stdout.readline()
        server.terminate()
    assert b"http://127.0.0.1:" in address and server.returncode == 0


@pytest.mark.parametrize("line", REFUSED)
def test_the_other_lines_are_refused_by_name(line, folder):
    tool, flag, *rest = line.split()
    if tool == "server":
        need_server()
    assert f"{flag}: not supported".encode() in quern(tool, flag, *rest, status=2).stderr
