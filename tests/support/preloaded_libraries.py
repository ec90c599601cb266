"""What `forked_cli` imports and builds ahead."""

import gc
from importlib import import_module

from pydantic import BaseModel

from execubench.common.startup import collect_garbage_less_often
from execubench.engines.registry import all_engines
from execubench.flows.serving.settings import configure_prefect

MODULES = """
    execubench.cli execubench.flows.benchmark execubench.flows.compare execubench.flows.upkeep execubench.flows.paid
    execubench.publish.build execubench.report.tables prefect.flow_engine prefect.task_engine prefect.main
    execubench.flows.serving.server fastapi execubench.report.plots scipy.stats
    execubench.flows.short_forms
"""


def build_validators(model):
    for each in model.__subclasses__():
        if each.__module__.startswith(("execubench", "prefect.client", "prefect.events")):
            each.model_rebuild(raise_errors=False)
        build_validators(each)


collect_garbage_less_often()
configure_prefect()
for name in MODULES.split():
    import_module(name)
list(all_engines())
build_validators(BaseModel)
gc.freeze()
