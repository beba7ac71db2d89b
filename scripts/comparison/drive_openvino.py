#!/usr/bin/env python3
"""Time openvino-genai's LLMPipeline on a GGUF file, as llama-bench would."""

import sys
from typing import Any

import driver

# Importing OpenVINO imports its converter, which reports that to Intel. OpenVINO runs without both.
modules: dict[str, Any] = sys.modules
modules["openvino.tools.ovc"] = modules["openvino_telemetry"] = None


def main() -> None:
    import numpy as np
    import openvino
    import openvino_genai

    parser = driver.make_parser(__doc__)
    parser.add_argument("--attention", choices=("PA", "SDPA"), default="PA")
    args = parser.parse_args()
    settings = {"INFERENCE_NUM_THREADS": args.threads, "ATTENTION_BACKEND": args.attention}
    try:
        pipeline = openvino_genai.LLMPipeline(args.model, "CPU", **settings)
    except RuntimeError as why:
        driver.cannot_load(why)

    def generate(n_prompt: int, n_gen: int) -> Any:
        """New tokens each time, so that no cached prefix serves."""
        tokens = openvino.Tensor(np.array([driver.random_tokens(n_prompt)], np.int64))
        config = openvino_genai.GenerationConfig(max_new_tokens=1 + n_gen, ignore_eos=True)
        return pipeline.generate(tokens, config).perf_metrics

    driver.run_tests(
        args,
        lambda n: n * 1000 / generate(n, 0).get_ttft().mean,
        lambda n: 1000 / generate(1, n).get_tpot().mean,
    )


if __name__ == "__main__":
    main()
