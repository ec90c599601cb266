"""What a runner's status says of the GPU."""

from execubench.engines.wire.runner import Runner, RunnerError
from execubench.errors import ExecubenchError
from execubench.schemas.job import Gpu
from execubench.schemas.request import Exchange, GpuUse

SOFTWARE_GPU = "Vulkan ran on a software renderer, {}. Its times say nothing of any GPU, and can't be published."


class GpuWatch:
    """Of a runner that has just loaded a model on Vulkan."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        status = runner.call("status").values
        if "gpu_name" not in status:
            raise ExecubenchError("The library did not open Vulkan as libvulkan.so.1, so its GPU is unknown.")
        self.gpu = Gpu(**{name: status[f"gpu_{name}"] for name in Gpu.model_fields})
        self._pipelines = status["gpu_pipelines"]

    def use_in(self, exchange: Exchange) -> GpuUse | None:
        """Describe the request that has just ended. What its own warm-ups compiled does not count."""
        try:
            status = self.runner.call("status").values
        except RunnerError:  # The next request reports that, with its cause.
            return None
        has_compiled = status["gpu_pipelines"] != self._pipelines
        self._pipelines = status["gpu_pipelines"]
        was_in_warmups = exchange.execution and status["gpu_runs_since_compiling"] >= exchange.execution.executions
        return GpuUse(peak_bytes=status["gpu_peak_bytes"], compiled_shaders=has_compiled and not was_in_warmups)
