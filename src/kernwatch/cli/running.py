"""The worker flags, with the command line's context."""

from kernwatch.cli.options import make_context
from kernwatch.runner.toolchains import Toolchains
from kernwatch.workflows.jobs import open_toolchains
from kernwatch.workflows.options import WorkerOptions


class Working(WorkerOptions):
    def toolchains(self) -> Toolchains:
        return open_toolchains(self, make_context())
