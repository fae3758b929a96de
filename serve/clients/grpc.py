"""The gRPC API, through tritonclient's generated stubs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import json_format
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

from triton_parity.core.errors import UnavailableError, shortened
from triton_parity.core.signature import Array, Arrays, triton_type
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import wire
from triton_parity.core.triton.config import Config
from triton_parity.serve.clients import grpc_tensors, request_errors, request_pool
from triton_parity.serve.clients.endpoint import Address, Endpoint, ModelMetadata, TensorMetadata
from triton_parity.serve.clients.request_errors import RejectedError, TransientError

_TRANSIENT_STATUSES = ("UNAVAILABLE", "INTERNAL", "UNKNOWN", "RESOURCE_EXHAUSTED")


class GrpcTransport:
    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        secure = address.scheme == "grpcs" or bool(endpoint.ca_cert and not address.scheme)
        self.url = f"{'grpcs' if secure else 'grpc'}://{address.target}"
        self._timeout = endpoint.timeout
        self._metadata = [(name.lower(), value) for name, value in address.headers.items()]
        options: list[tuple[str, int | str]] = [
            ("grpc.max_send_message_length", -1),
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", int(not address.bypasses_proxy)),
            ("grpc.max_reconnect_backoff_ms", 500),
        ]
        if address.ip_address:  # gRPC also checks the server's certificate against this name.
            options.append(("grpc.default_authority", address.authority))
        if secure:
            paths = (endpoint.ca_cert, endpoint.client_key, endpoint.client_cert)
            contents = [Path(path).read_bytes() if path else None for path in paths]
            credentials = grpc.ssl_channel_credentials(*contents)
            self._channel = grpc.secure_channel(address.target, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address.target, options)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def _call(self, method: Any, request: Any) -> Any:
        try:
            call = method.future(request, timeout=self._timeout, metadata=self._metadata)
            request_pool.abort_with(call.cancel)
            return call.result()
        except grpc.RpcError as error:
            raise self._explain(error.code().name, shortened(str(error.details()))) from None
        finally:
            request_pool.finished()

    def _explain(self, status: str, details: str) -> UnavailableError:
        """Return the error for a failed call. `details` is gRPC's or Triton's own text."""
        if status == "DEADLINE_EXCEEDED":
            return request_errors.timed_out(self.url, self._timeout)
        if status in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            return request_errors.denied(self.url, status)
        if "This protocol is restricted" in details:  # Triton sends it as UNAVAILABLE.
            return request_errors.denied(self.url, "a restricted protocol", details)
        if status == "RESOURCE_EXHAUSTED" and "larger than max" in details:
            return request_errors.too_large(self.url, details, "Raise that limit, or use HTTP.")
        if "failed to connect" in details:
            return TransientError(
                f"No gRPC server answers at {self.url}: {details}",
                "Start one with `triton-parity serve`. Triton's gRPC port is usually 8001.",
            )
        transient = status in _TRANSIENT_STATUSES and "unknown model" not in details
        error_type = TransientError if transient else RejectedError
        message = f"The server at {self.url} answered {status}: {details}"
        return error_type(message, cause=request_errors.cause_of(details), status=status)

    def ping(self) -> None:
        self._call(self._stub.ServerLive, messages.ServerLiveRequest())

    def extensions(self) -> list[str]:
        reply = self._call(self._stub.ServerMetadata, messages.ServerMetadataRequest())
        return list(reply.extensions)

    def metadata(self, name: str, version: str) -> ModelMetadata:
        request = messages.ModelMetadataRequest(name=name, version=version)
        reply = self._call(self._stub.ModelMetadata, request)
        inputs, outputs = (
            tuple(TensorMetadata(each.name, each.datatype, tuple(each.shape)) for each in side)
            for side in (reply.inputs, reply.outputs)
        )
        return ModelMetadata(tuple(reply.versions), inputs, outputs)

    def is_ready(self, name: str, version: str) -> bool:
        request = messages.ModelReadyRequest(name=name, version=version)
        return bool(self._call(self._stub.ModelReady, request).ready)

    def infer_standard(
        self, name: str, version: str, inputs: Arrays
    ) -> tuple[str, dict[str, Array]]:
        request = messages.ModelInferRequest(model_name=name, model_version=version)
        grpc_tensors.add_inputs(request, inputs)
        reply = self._call(self._stub.ModelInfer, request)
        try:
            return reply.model_version, grpc_tensors.outputs_of(reply)
        except ValueError as error:
            raise request_errors.damaged_reply(self.url, name, error) from None

    def index(self) -> list[dict[str, Any]]:
        reply = self._call(self._stub.RepositoryIndex, messages.RepositoryIndexRequest())
        return [json_format.MessageToDict(row) for row in reply.models]

    def versions(self, name: str) -> list[str]:
        request = messages.ModelMetadataRequest(name=name)
        return list(self._call(self._stub.ModelMetadata, request).versions)

    def config(self, name: str, version: str) -> Config:
        request = messages.ModelConfigRequest(name=name, version=version)
        return configs.as_published(self._call(self._stub.ModelConfig, request).config)

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        request = messages.ModelStatisticsRequest(name=name, version=version)
        (counters,) = self._call(self._stub.ModelStatistics, request).model_stats
        return json_format.MessageToDict(counters, preserving_proto_field_name=True)

    def infer(
        self, name: str, version: str, inputs: Arrays, class_counts: Mapping[str, int] | None = None
    ) -> tuple[str, dict[str, Array]]:
        request = messages.ModelInferRequest(model_name=name, model_version=version)
        for key, array in inputs.items():
            request.inputs.add(name=key, datatype=triton_type(array.dtype), shape=array.shape)
            request.raw_input_contents.append(wire.encode_tensor(array))
        for key, count in (class_counts or {}).items():
            request.outputs.add(name=key).parameters["classification"].int64_param = count
        reply = self._call(self._stub.ModelInfer, request)
        try:
            return reply.model_version or version, {
                out.name: wire.decode_tensor(out.name, out.datatype, list(out.shape), raw)
                for out, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
            }
        except ValueError as error:
            raise request_errors.damaged_reply(self.url, name, error) from None

    def close(self) -> None:
        self._channel.close()
