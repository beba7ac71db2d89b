"""What the drivers share. Each runs under a peer's Python, as a small llama-bench."""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Callable
from typing import NoReturn


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("-m", dest="model", required=True)
    parser.add_argument("-t", dest="threads", type=int, default=2)
    parser.add_argument("-p", dest="prompts", type=numbers, default=[512])
    parser.add_argument("-n", dest="gen", type=int, default=32)
    parser.add_argument("-r", dest="repetitions", type=int, default=1)
    return parser


def random_tokens(count: int) -> list[int]:
    """Every vocabulary has these ids, and no speed depends on which they are."""
    return random.choices(range(256), k=count)


def cannot_load(why: object) -> NoReturn:
    """In llama-bench's words, which the comparison looks for."""
    sys.exit(f"failed to load model: {' '.join(str(why).split())}")


def run_tests(
    args: argparse.Namespace, prompt: Callable[[int], float], decode: Callable[[int], float]
) -> None:
    """Each function takes a number of tokens, and returns their rate."""
    for n_prompt, n_gen in [*((n, 0) for n in args.prompts), (0, args.gen)]:
        if n_prompt or n_gen:
            test = prompt if n_prompt else decode
            rates = [test(n_prompt + n_gen) for _ in range(args.repetitions)]
            row = {"n_prompt": n_prompt, "n_gen": n_gen, "avg_ts": statistics.fmean(rates)}
            print(json.dumps({**row, "samples_ts": rates}), flush=True)
