"""What Prefect alone costs: a flow with as many tasks as the default plan has, none of which does anything."""

from execubench.common.startup import collect_garbage_less_often
from execubench.flows.serving.settings import configure_prefect

TASKS = 45


def main() -> None:
    collect_garbage_less_often()
    configure_prefect()
    from prefect import flow

    from execubench.flows.serving.server import prefect_server
    from execubench.tasks.stage import stage

    @stage("nothing")
    def nothing() -> None: ...

    @flow
    def empty() -> None:
        for _ in range(TASKS):
            nothing()

    with prefect_server():
        empty()


if __name__ == "__main__":
    main()
