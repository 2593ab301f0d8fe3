"""Configures a pruning run, starts this host's pruning nodes and waits for the result."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ce_core.config.fleet import (
    CLOUD_NODE_NAME,
    Fleet,
    check_namespace,
    format_validation_error,
    load_fleet,
)
from ce_core.config.settings import PRUNING_GOALS
from ce_core.config.topology import (
    PRUNING_NAMESPACE,
    RESULT_FILE_NAME,
    create_pruning_specs,
    get_node_hosts,
    get_original_model_path,
    get_pruned_model_path,
    get_work_directory,
)
from ce_core.errors import InputError
from ce_core.formats.tensor_file import compute_digest, read_kind
from ce_core.output_kinds import PRUNED_MODEL
from ce_core.outputs import (
    check_inputs_outside,
    check_output_files,
    claim_fleet_directory,
    claim_output_file,
)
from ce_fleet.supervisor.node_states import PruningProgress, get_pruning_progress
from ce_fleet.supervisor.processes import is_local_host
from ce_fleet.supervisor.running_fleet import RunningFleet, run_fleet
from ce_ros.isolation import isolate_domain

_POLL_PERIOD_SECONDS = 0.5


class PruningRun:
    def __init__(self, fleet: Fleet, fleet_path: Path | None, namespace: str) -> None:
        """Validates the inputs and the output before any node starts.

        If `fleet_path` is None, the run is standalone: it uses an isolated DDS domain, and
        `fleet.output` is a scratch directory that is deleted after a successful run.
        """
        check_namespace(namespace)
        self._fleet, self._fleet_path = fleet, fleet_path
        self.output_path = get_pruned_model_path(fleet)
        self._local_nodes = [
            name for name, host in get_node_hosts(fleet).items() if is_local_host(host)
        ]
        if not self._local_nodes:
            raise InputError(f"{fleet_path}: no pruning node is assigned to this host")
        self._is_cloud_local = CLOUD_NODE_NAME in self._local_nodes
        if self._is_cloud_local:
            self._check_cloud_files()
        if fleet.pruning.data and not fleet.hosts:
            fleet.pruning.data.stat()
        # A namespace derived from the output path separates standalone runs on one machine.
        suffix = "" if fleet_path else f"_{compute_digest({}, str(self.output_path))}"
        self._namespace = f"{namespace.strip('/')}/{PRUNING_NAMESPACE}{suffix}".lstrip("/")
        self._result_path = get_work_directory(fleet, CLOUD_NODE_NAME) / RESULT_FILE_NAME

    def run_nodes(
        self,
        report_callback: Callable[[str], None],
        progress_callback: Callable[[PruningProgress], None],
    ) -> dict[str, Any] | None:
        """Returns the cloud node's result. If that node is on another host, runs the local nodes
        until `KeyboardInterrupt` and returns None."""
        with self._start_nodes(report_callback) as running_fleet:
            if not self._is_cloud_local:
                with suppress(KeyboardInterrupt):
                    running_fleet.spin_until(lambda: False)
                return None
            self._wait_for_result(running_fleet, report_callback, progress_callback)
        result = json.loads(self._result_path.read_text())
        if not self._fleet_path:
            shutil.rmtree(self._fleet.output)
        return result

    def _check_cloud_files(self) -> None:
        model_path, settings = get_original_model_path(self._fleet), self._fleet.pruning
        inputs = model_path, settings.data, settings.val, self._fleet_path
        check_output_files([self.output_path], PRUNED_MODEL, inputs)
        if not self._fleet_path:
            check_inputs_outside([self._fleet.output], inputs)
        if model_path and (kind := read_kind(model_path)) not in ("detector", "classifier"):
            raise InputError(f"{model_path}: is a {kind} file; expected a detector or a classifier")
        if settings.val:
            settings.val.stat()

    @contextmanager
    def _start_nodes(self, report_callback: Callable[[str], None]) -> Iterator[RunningFleet]:
        fleet = self._fleet
        specs = create_pruning_specs(fleet, self._local_nodes, self._namespace)
        node_paths = [f"{PRUNING_NAMESPACE}/{name}" for name in self._local_nodes]
        get_work_directory(fleet, "").mkdir(parents=True, exist_ok=True)
        with (
            claim_fleet_directory(fleet.output, node_paths),
            claim_output_file(self.output_path, PRUNED_MODEL)
            if self._is_cloud_local
            else nullcontext(),
            nullcontext() if self._fleet_path else isolate_domain(),
            run_fleet(
                fleet, specs, is_attaching=fleet.is_pruning_live, report_callback=report_callback
            ) as running_fleet,
        ):
            self._result_path.unlink(missing_ok=True)
            report_callback(f"started {len(specs)} nodes; logs in {fleet.output / 'logs'}")
            yield running_fleet

    def _wait_for_result(
        self,
        running_fleet: RunningFleet,
        report_callback: Callable[[str], None],
        progress_callback: Callable[[PruningProgress], None],
    ) -> None:
        cloud_path = f"{self._namespace}/{CLOUD_NODE_NAME}"
        process, reported_messages = running_fleet.get_process(cloud_path), {""}

        def is_complete() -> bool:
            return process.exit_status is not None and self._result_path.exists()

        while not running_fleet.spin_until(is_complete, _POLL_PERIOD_SECONDS):
            if process.exit_status == 0 and not self._result_path.exists():
                process.start()  # another process stopped it with SIGINT or SIGTERM
            message = running_fleet.get_status_value(cloud_path, "last_message")
            if message not in reported_messages:
                reported_messages.add(message)
                report_callback(message)
            if progress := get_pruning_progress(running_fleet, cloud_path):
                progress_callback(progress)


def create_pruning_fleet(
    fleet_path: Path | None,
    model_path: Path | None,
    preset: str | None,
    device: str | None,
    pruning_overrides: dict[str, Any],
) -> Fleet:
    """Merge the arguments into the fleet file, or into the defaults if `fleet_path` is None.

    `pruning_overrides` holds values for the `pruning` section; None values are ignored. A goal
    among them replaces the file's goal.
    """
    overrides = {key: value for key, value in pruning_overrides.items() if value is not None}
    fields: dict[str, Any]
    if fleet_path:
        fleet = load_fleet(fleet_path)
        fields = fleet.model_dump(exclude_unset=True) | {"output": fleet.output}
    elif model_path and {"data", "out"} <= overrides.keys():
        check_output_files([overrides["out"]], PRUNED_MODEL, [model_path])
        scratch_directory = overrides["out"].with_name(f"{overrides['out'].name}.pruning")
        if scratch_directory.exists() and not (scratch_directory / PRUNING_NAMESPACE).is_dir():
            raise InputError(f"{scratch_directory}: holds other files; choose another --out")
        fields = {"output": scratch_directory}
    else:
        raise InputError("expected MODEL, DATA and --out, or --fleet")
    replaced_keys = PRUNING_GOALS if overrides.keys() & set(PRUNING_GOALS) else ()
    fields["pruning"] = {
        key: value for key, value in fields.get("pruning", {}).items() if key not in replaced_keys
    } | overrides
    fields |= {
        key: value for key, value in {"model": model_path, "preset": preset}.items() if value
    }
    if device:
        fields["detector"] = fields.get("detector", {}) | {"device": device}
    try:
        return Fleet.model_validate(fields)
    except ValidationError as error:
        raise InputError(
            format_validation_error(error).removeprefix("pruning").lstrip(".: ")
        ) from error
