#!/usr/bin/env python3
"""Time llama_decode through llama-cpp-python, as llama-bench would."""

import argparse
import ctypes
import logging
import time

import driver
import llama_cpp as llama

BATCH = 512
MAIN, SPARE = 0, 1  # sequences


class Engine:
    def __init__(self, args: argparse.Namespace) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = 0
        settings.use_extra_bufts = bool(args.extra_bufts)
        model = llama.llama_model_load_from_file(args.model.encode(), settings)
        if not model:
            driver.cannot_load(args.model)

        self.depth: int = args.depth
        params = llama.llama_context_default_params()
        params.n_ctx = self.depth + max(*args.prompts, args.gen, 1)
        params.n_batch = params.n_ubatch = BATCH
        params.n_threads = params.n_threads_batch = args.threads
        params.flash_attn_type = args.flash_attention
        params.swa_full = False
        if self.depth:
            params.n_seq_max, params.kv_unified = 2, True
        self.context = llama.llama_init_from_model(model, params)
        if not self.context:
            raise SystemExit("failed to make a context")
        self.memory = llama.llama_get_memory(self.context)

    def feed(self, count: int) -> None:
        for first in range(0, count, BATCH):
            size = min(count - first, BATCH)
            tokens = (llama.llama_token * size)(*driver.random_tokens(size))
            if status := llama.llama_decode(self.context, llama.llama_batch_get_one(tokens, size)):
                raise SystemExit(f"llama_decode returned {status}")
        llama.llama_synchronize(self.context)

    def fill(self) -> None:
        """Computes one batch, and copies its keys and values until they reach the depth."""
        self.feed(BATCH)
        size = llama.llama_state_seq_get_size(self.context, MAIN)
        state = (ctypes.c_uint8 * size)()
        llama.llama_state_seq_get_data(self.context, state, size, MAIN)
        for position in range(BATCH, self.depth, BATCH):
            if not llama.llama_state_seq_set_data(self.context, state, size, SPARE):
                raise SystemExit("failed to copy the cache")
            llama.llama_memory_seq_add(self.memory, SPARE, -1, -1, position)
            llama.llama_memory_seq_cp(self.memory, SPARE, MAIN, -1, -1)
            llama.llama_memory_seq_rm(self.memory, SPARE, -1, -1)
        self.feed(1)  # which turns the copied keys to their positions

    def rate(self, passes: list[int]) -> float:
        llama.llama_memory_seq_rm(self.memory, MAIN, self.depth, -1)
        assert llama.llama_memory_seq_pos_max(self.memory, MAIN) + 1 == self.depth
        start = time.perf_counter()
        for count in passes:
            self.feed(count)
        return sum(passes) / (time.perf_counter() - start)


def main() -> None:
    parser = driver.make_parser(__doc__)
    parser.add_argument("-d", dest="depth", type=int, default=0, help=f"a multiple of {BATCH}")
    parser.add_argument("-fa", dest="flash_attention", type=int, choices=(0, 1), default=1)
    parser.add_argument("--extra-bufts", type=int, choices=(0, 1), default=1)
    args = parser.parse_args()
    if args.depth % BATCH:
        parser.error(f"-d: not a multiple of {BATCH}")
    engine = Engine(args)
    if args.depth:
        engine.fill()
    driver.run_tests(args, lambda n: engine.rate([n]), lambda n: engine.rate([1] * n))


if __name__ == "__main__":
    main()
