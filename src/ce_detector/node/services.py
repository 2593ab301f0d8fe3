"""The services through which an operator inspects and changes a view's model.

Each service responds immediately. A change then runs in a background thread, one at a time.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from cloud_edge import srv
from rclpy.node import Node

from ce_core.errors import InputError, format_error
from ce_core.formats.patch_file import Patch
from ce_core.keys import Key
from ce_core.protocols import PatchReport
from ce_detector.adaptive_view import AdaptiveView
from ce_ros.calls import create_signed_service

_MAX_LISTED_REVERTED_IDS = 64


class PatchServices:
    def __init__(
        self,
        node: Node,
        key: Key,
        *,
        get_view: Callable[[], AdaptiveView | None],
        report_callback: Callable[[PatchReport], None],
    ) -> None:
        """`get_view` returns None while the node is unconfigured."""
        self._get_view, self._report_callback = get_view, report_callback
        self._logger, self._error_message = node.get_logger(), ""
        self._change_thread = threading.Thread()
        create_signed_service(
            node, key, srv.DescribeModel, "~/describe_model", self._describe_model, is_public=True
        )
        for service_type, name, handler in (
            (srv.ApplyPatch, "~/apply_patch", self._apply_patch),
            (srv.RevertPatch, "~/revert_patch", self._revert_patch),
            (srv.GetPatch, "~/get_patch", self._get_patch),
            (srv.LendFrames, "~/lend_frames", self._export_frames),
            (srv.SwapModel, "~/swap_model", self._swap_model),
        ):
            callback = partial(self._dispatch_request, handler)
            create_signed_service(node, key, service_type, name, callback)

    def wait_for_change(self) -> None:
        if self._change_thread.is_alive():
            self._change_thread.join()

    def _describe_model(self, _request: Any, response: Any) -> None:
        # Read before the model: if `changing` is false, the model below includes the last change.
        response.changing = self._change_thread.is_alive()
        if view := self._get_view():
            model = view.detector.model
            response.identity, response.classes = model.identity, list(model.classes)
            response.patches = [patch.id for patch in model.patches]
            response.remedies = [patch.patch_type for patch in model.patches]
            response.patched_classes = [patch.class_name for patch in model.patches]
            response.sizes = [len(patch.encode()) for patch in model.patches]
            reverted_ids = view.active_model.store.list_reverted_ids()[-_MAX_LISTED_REVERTED_IDS:]
            response.reverted = [
                patch_id for patch_id in reverted_ids if patch_id not in response.patches
            ]
            response.failure = self._error_message

    def _dispatch_request(
        self, handler: Callable[[AdaptiveView, Any, Any], None], request: Any, response: Any
    ) -> None:
        if (view := self._get_view()) is None:
            raise InputError("the detector is not configured")
        handler(view, request, response)

    def _apply_patch(self, view: AdaptiveView, request: Any, response: Any) -> None:
        patch = Patch.decode(request.data.tobytes())
        view.detector.model.with_patch(patch)  # Raises `InputError` if the patch is incompatible.
        self._start_change(partial(view.active_model.apply_patch, patch))
        response.started, response.message = True, patch.id

    def _revert_patch(self, view: AdaptiveView, request: Any, response: Any) -> None:
        if request.id not in ("", *(patch.id for patch in view.detector.model.patches)):
            raise InputError(f"no patch {request.id!r} is in use")
        self._start_change(partial(view.active_model.revert_patch, request.id))
        response.started = True

    def _get_patch(self, view: AdaptiveView, request: Any, response: Any) -> None:
        response.data.frombytes(view.active_model.store.find_patch(request.id).encode())

    def _export_frames(self, view: AdaptiveView, _request: Any, response: Any) -> None:
        self._start_change(view.model_swapper.export_frames)
        response.started = True

    def _swap_model(self, view: AdaptiveView, request: Any, response: Any) -> None:
        if not 0 <= request.tolerance <= 1:
            raise InputError(f"tolerance={request.tolerance} is outside the range 0 to 1")
        swap_model = partial(view.model_swapper.swap_model, request.model, request.tolerance)
        self._start_change(
            swap_model if request.model else view.active_model.restore_previous_model
        )
        response.started = True

    def _start_change(self, change: Callable[[], PatchReport | None]) -> None:
        if self._change_thread.is_alive():
            raise InputError("another change is in progress")
        self._error_message = ""
        self._change_thread = threading.Thread(target=self._run_change, args=[change], daemon=True)
        self._change_thread.start()

    def _run_change(self, change: Callable[[], PatchReport | None]) -> None:
        try:
            if (report := change()) and report.patch:
                self._report_callback(report)
        except Exception as error:  # The caller reads the outcome from `~/describe_model` later.
            self._error_message = format_error(error)
            self._logger.error(f"change failed: {self._error_message}")
