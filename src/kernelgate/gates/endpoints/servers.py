"""Starts and stops the two servers, and finds out whether the candidate is running the wheels under test."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from kernelgate.config.inputs import Endpoints, Server
from kernelgate.errors import BadInput, CannotRun
from kernelgate.evidence.records import Result
from kernelgate.gates.endpoints.client import Client
from kernelgate.gates.endpoints.replies import Observed
from kernelgate.gates.measure.checks import precondition, with_checks
from kernelgate.gates.measure.job import SERVER_VARIABLES, Job
from kernelgate.gates.measure.provenance import mapped_files, native_libraries
from kernelgate.sandbox.messages import say

STOP_SECONDS = 30
LOG_LINES = 20


class Servers:
    """Two started servers with one URL take turns, for a model that fills the machine.

    If this process is killed, its supervisor kills the servers too.
    """

    def __init__(self, job: Job, settings: Endpoints) -> None:
        self.job, self.settings = job, settings
        arms = {"control": settings.control, "candidate": settings.candidate}
        self.clients = {arm: Client(arm, server, settings) for arm, server in arms.items()}
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self.served: dict[str, Observed] = {}
        self.loaded_wheels: list[bool] = []  # for each of the candidate's lives

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for arm in list(self.running):
            self._stop(arm)
        for client in self.clients.values():
            client.http.close()

    def use(self, arm: str) -> Client:
        client = self.clients[arm]
        if client.server.command and arm not in self.running:
            for other in list(self.running):
                if self.clients[other].http.base_url == client.http.base_url:
                    self._stop(other)
            self._start(arm, client)
        if arm not in self.served:
            self.served[arm] = client.observe()
            if any(other != self.served[arm] for other in self.served.values()):
                differences = "; ".join(f"{name} has {observed}" for name, observed in self.served.items())
                raise CannotRun(f"the servers differ: {differences}. Serve both alike")
        return client

    def vouch(self, result: Result) -> Result:
        """Adds the serving contract and the binding. Call it once the servers have been stopped."""
        bound = bool(self.loaded_wheels) and all(self.loaded_wheels)
        if bound:
            reason = "the candidate server had loaded the native code of the wheels under test"
        elif self.settings.allow_unbound:
            reason = "unbound: nothing shows which wheel answered, and the policy allows that"
        else:
            started = self.settings.candidate.command
            fix = "Make its `command` import them from PYTHONPATH" if started else "Start it with `command`"
            reason = (
                "unbound: the candidate server was not seen to load the wheels under test. "
                f"{fix}, or set `allow_unbound` in the policy"
            )
        return with_checks(
            result.model_copy(update={"summary": result.summary + ("" if bound else "; unbound")}),
            precondition("binding", bound or self.settings.allow_unbound, reason),
            bound=bound,
            contract=self.settings.control.contract.model_dump(),
            served={arm: model.model_dump() for arm, model in self.served.items()},
            retries={arm: client.retried for arm, client in self.clients.items()},
        )

    def _start(self, arm: str, client: Client) -> None:
        server, log = client.server, self.job.work / f"{arm}.log"
        if client.is_up():
            raise CannotRun(f"something already answers at {server.url}. Stop it, or choose another port")
        say(f"  starting the {arm} server")
        try:
            with log.open("wb") as output:
                process = self.running[arm] = subprocess.Popen(
                    server.command,
                    env=self._variables(arm, server),
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
        except OSError as error:
            raise BadInput(
                f"Cannot start {server.command[0]!r}: {error.strerror}. Correct `command`."
            ) from None
        deadline = time.monotonic() + self.settings.start_seconds
        while not client.is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                say("\n".join(client.redact(log.read_text(errors="replace")).splitlines()[-LOG_LINES:]))
                problem = (
                    "in `start_seconds`" if process.poll() is None else f"(exit code {process.returncode})"
                )
                raise CannotRun(f"the {arm} server did not come up {problem}")
            time.sleep(0.2)

    def _variables(self, arm: str, server: Server) -> dict[str, str]:
        """Only the candidate finds the wheels, and each server sees only its own key."""
        keys = {client.server.api_key_variable for client in self.clients.values()} - {
            server.api_key_variable
        }
        variables = {name: value for name, value in os.environ.items() if name not in keys}
        variables |= json.loads(variables.pop(SERVER_VARIABLES, "{}"))
        variables["PATH"] = self._path(server, variables["PATH"])
        if arm == "control":
            for name in ("PATH", "PYTHONPATH"):
                entries = variables.get(name, "").split(os.pathsep)
                kept = (entry for entry in entries if not Path(entry).is_relative_to(self.job.site.parent))
                variables[name] = os.pathsep.join(kept)
        return variables | server.env

    def _path(self, server: Server, callers: str) -> str:
        """A program from a virtual environment comes with that environment's `python`, as if it were activated."""
        folders = [self.job.site.parent / "bin"]
        program = shutil.which(server.command[0], path=callers)
        if program and (Path(program).parent / "python").exists():
            folders.append(Path(program).absolute().parent)
        return os.pathsep.join([*map(str, folders), callers])

    def _stop(self, arm: str) -> None:
        process = self.running.pop(arm)
        if arm == "candidate":
            self.loaded_wheels.append(bool(native_libraries(self.job.site) & _mapped_by_group(process.pid)))
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(STOP_SECONDS)


def _mapped_by_group(group: int) -> set[Path]:
    files: set[Path] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getpgid(int(process.name)) == group:
                files |= mapped_files(process.name)
    return files
