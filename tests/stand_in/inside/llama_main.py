"""llama_main's flags around ExecuTorch's own TextLLMRunner, whose native code prints all the output."""

import argparse
import os
from pathlib import Path

from execubench.isolated.native import bindings


def main():
    parser = argparse.ArgumentParser()
    for name in ("model_path", "tokenizer_path", "prompt_file"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--max_new_tokens", type=int, default=-1)
    parser.add_argument("--cpu_threads", type=int, default=1)
    parser.add_argument("--warmup", action="store_true")
    # Taken, but without effect: the Python binding has no such setting.
    parser.add_argument("--ignore_eos", action="store_true")
    flags = parser.parse_args()

    bindings()._unsafe_reset_threadpool(flags.cpu_threads)
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    runner = TextLLMRunner(flags.model_path, flags.tokenizer_path)
    prompt = Path(flags.prompt_file).read_text()
    settings = {"max_new_tokens": flags.max_new_tokens, "temperature": flags.temperature}
    if flags.warmup:
        runner.generate(prompt, GenerationConfig(echo=False, warming=True, **settings))
        runner.reset()
    runner.generate(prompt, GenerationConfig(echo=True, **settings))


if __name__ == "__main__":
    main()
    os._exit(0)
