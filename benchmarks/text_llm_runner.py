"""ExecuTorch's own runner with nothing around it, as a baseline. It runs in the ExecuTorch environment."""

import sys
from typing import Any

from execubench.common.child import serve
from execubench.isolated.native import bindings


def main() -> None:
    bindings()._unsafe_reset_threadpool(int(sys.argv[3]))
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    runner = TextLLMRunner(*sys.argv[1:3])

    def generate(request: dict[str, Any]) -> dict[str, Any]:
        pieces: list[str] = []
        found: dict[str, Any] = {}

        def keep(stats: Any) -> None:
            found["steps"] = stats.num_generated_tokens
            found["prefill_ms"] = stats.prompt_eval_end_ms - stats.inference_start_ms
            found["decode_ms"] = stats.inference_end_ms - stats.prompt_eval_end_ms

        runner.reset()
        config = GenerationConfig(echo=False, max_new_tokens=request["max_tokens"], temperature=0.0, warming=True)
        runner.generate(request["prompt"], config, pieces.append if request.get("text") else None, keep)
        return {**found, "pieces": pieces}

    serve(generate)


if __name__ == "__main__":
    main()
