"""Servers without Triton's extensions. A proxy in front of the real Triton takes them away."""

import json
import re
from contextlib import contextmanager

import numpy as np
import pytest
from faulty_proxy import SIZE, proxy
from helpers import failed
from tritonclient.grpc import service_pb2

from triton_parity import serve, validate
from triton_parity.core import InputError, ModelError, Signature, TensorSpec, UnavailableError
from triton_parity.core.signature import NUMPY_TYPES
from triton_parity.core.triton import wire
from triton_parity.serve.clients import grpc_tensors, request_errors, served_model
from triton_parity.serve.clients.endpoint import ModelMetadata, TensorMetadata
from triton_parity.serve.clients.standard_signature import ASSUMED_BATCH_LIMIT, contract_of

STANDARD = r"/v2(/health/\w+|/models/[^/]+(/versions/[^/]+)?(/ready|/infer)?)?"
ONE = {"input__0": np.zeros((1, 3, 32, 32), "f4")}


def unchanged(_):
    pass


@pytest.fixture
def plain(server, monkeypatch):
    """Yields a URL. `metadata` and `reply` edit a model's metadata and its replies in place."""
    monkeypatch.setattr(request_errors, "RETRY_PAUSES", (0.01,))

    @contextmanager
    def opened(metadata=unchanged, reply=unchanged, fault=unchanged, extensions=()):
        def strip(request):
            if not re.fullmatch(STANDARD, request.path) or SIZE in request.headers:
                return request.send(404, b"404 page not found")
            if fault(request):
                return True
            document = json.loads(request.content or "{}")
            if request.path == "/v2":
                document["extensions"] = extensions
            elif "outputs" in document:
                (reply if request.inference else metadata)(document)
            request.content = json.dumps(document).encode()

        with proxy(server.url, strip) as url:
            yield url

    return opened


def judge(shapes, url, name="pt", repo=None):
    with serve.connect(name, url, repo=repo or shapes.repo) as served:
        assert (served.identity.served_config, served.identity.sha256) == (None, None)
        return validate.compare(
            "pt",
            [served],
            data=shapes.data,
            data_options=validate.DataOptions(limit=40),
            location=validate.Location(shapes.repo, "local"),
        ).candidates[0]


def nested_and_renamed(reply):
    del reply["model_version"]
    (output,) = reply["outputs"]
    output.update(name="scores", data=np.reshape(output["data"], output["shape"]).tolist())


def states_nothing(metadata):
    metadata.update(versions=None, inputs=[], outputs=[])


def open_sizes(metadata):
    for tensor in (*metadata["inputs"], *metadata["outputs"]):
        tensor["shape"] = [-1] * len(tensor["shape"])


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("fp16", {}),
        ("one", {}),
        ("pt", {"metadata": states_nothing, "reply": nested_and_renamed}),
        ("pt:1", {"metadata": open_sizes}),
        ("pt", {"extensions": ["model_configuration", "binary_tensor_data"]}),
        ("pt", {"fault": lambda r: r.path == "/v2" and r.send(403, b"")}),
    ],
)
def test_a_sound_model_passes(plain, shapes, name, edits):
    with plain(**edits) as url:
        assert failed(judge(shapes, url, name)) == set()


def edit_data(change):
    return lambda reply: reply["outputs"][0].update(data=change(reply["outputs"][0]["data"]))


@pytest.mark.parametrize(
    "edits",
    [
        {"reply": edit_data(lambda data: data[::-1])},
        {"reply": edit_data(lambda data: [None, *data[1:]])},
        {"reply": lambda reply: reply["outputs"][0].update(datatype="FP64")},
        {"reply": lambda reply: reply["outputs"].clear()},
        {"fault": lambda r: r.inference and r.send(500, b'{"error": "KeyError"}')},
    ],
)
def test_a_faulty_model_fails(plain, shapes, edits):
    with plain(**edits) as url:
        assert judge(shapes, url).verdict == "fail"


def test_a_failing_server_is_not_a_failing_model(plain, shapes):
    ready = [True]

    def fault(request):
        if request.inference:
            return request.send(status, b"")
        return request.path.endswith("/ready") and not ready[0] and request.send(503, b"")

    with plain(fault=fault) as url, serve.connect("pt", url, repo=shapes.repo) as model:
        for status, ready[0], words in ((502, True, "HTTP 502"), (500, False, "no longer ready")):
            with pytest.raises(UnavailableError, match=words) as raised:
                model.run(ONE)
            assert not isinstance(raised.value, ModelError), status
        with (
            pytest.raises(UnavailableError, match="still not ready"),
            serve.connect("pt", serve.Endpoint(url, wait=0)),
        ):
            pass


def test_a_model_that_changes_during_the_run_is_noticed(plain, shapes):
    version = ["a"]
    with (
        plain(
            lambda metadata: metadata.update(versions=version),
            lambda reply: reply.update(model_version=version[0]),
        ) as url,
        serve.connect("pt", url, repo=shapes.repo) as model,
    ):
        model.run(ONE)
        assert str(model.identity) == "pt:a"
        version[0] = "b"
        with pytest.raises(UnavailableError, match="version b answered"):
            model.run(ONE)
        with pytest.raises(UnavailableError, match="metadata changed"):
            model.confirm()


def test_any_version_is_sent_as_one_part_of_the_path(plain, tmp_path):
    version, paths = "2024/01 ü?", []
    tensors = [{"name": "x", "datatype": "INT64", "shape": [1]}]
    document = {"versions": [version], "inputs": tensors, "outputs": [tensors[0] | {"data": [7]}]}

    def answer(request):
        paths.append(request.path)
        return "/versions/" in request.path and request.send(200, json.dumps(document).encode())

    with plain(fault=answer) as url, serve.connect(f"m:{version}", url, repo=tmp_path) as model:
        assert model.run({"x": np.array([[1]])})["x"].tolist() == [[7]]
    assert model.identity.version == version
    assert paths[-1] == "/v2/models/m/versions/2024%2F01%20%C3%BC%3F/infer"


@pytest.mark.parametrize(
    ("reference", "metadata", "words"),
    [
        ("absent", unchanged, "There is no model 'absent'"),
        ("pt:9", unchanged, "no version 9 of 'pt'; it serves 1"),
        ("pt", states_nothing, "does not state the inputs and outputs"),
        ("pt:", unchanged, "version cannot be read"),
        ("pt:..", unchanged, "version cannot be read"),
    ],
)
def test_bad_names_are_input_errors(plain, tmp_path, reference, metadata, words):
    with (
        plain(metadata) as url,
        pytest.raises(InputError, match=words),
        serve.connect(reference, url, repo=tmp_path),
    ):
        pass


def test_another_models_signature_can_stand_in(plain, shapes, tmp_path):
    with plain(states_nothing) as url, served_model.open_server(url) as opened:
        like = opened.model("pt", shapes.repo).signature
        too_many = Signature(like.inputs, like.outputs, max_batch_size=64)
        assert opened.model("fp16", tmp_path, too_many).signature == like  # The limit was tried.


def test_triton_keeps_its_extensions_and_its_numbered_versions(server, shapes):
    with served_model.open_server(server.url) as opened:
        assert opened.model("pt", shapes.repo).identity.served_config.name == "pt"
        with pytest.raises(InputError, match="not a number"):
            opened.model("pt:v1", shapes.repo)


def spec(shape, name="x", **more):
    return TensorSpec(name, "FP32", shape, **more)


@pytest.mark.parametrize(
    ("stated", "known", "sample", "limit", "sent"),
    [
        ((-1, 4), None, (4,), ASSUMED_BATCH_LIMIT, (1, 4)),
        ((-1,), None, (), ASSUMED_BATCH_LIMIT, (1,)),
        ((1, 4), None, (4,), 0, (1, 4)),
        ((2, 4), None, (2, 4), 0, (2, 4)),
        ((-1, -1), (spec((4,), "other"), 5), (4,), 5, (1, 4)),
        ((-1, 1), (spec(()), 5), (), 5, (1, 1)),
        ((-1, 4), (spec((3,)), 5), (4,), ASSUMED_BATCH_LIMIT, (1, 4)),
        ((-1, 4), (spec((4,)), 0), (4,), ASSUMED_BATCH_LIMIT, (1, 4)),
        ((-1, 4), (spec((-1, 4)), 0), (-1, 4), 0, (1, 4)),
        ((4,), (spec((4,)), 5), (4,), 0, (4,)),
        (None, (spec((4,)), 0), (4,), 0, (1, 4)),
        (None, (spec((4,), batch_axis=False), 0), (4,), 0, (4,)),
    ],
)
def test_the_batch_dimension(stated, known, sample, limit, sent):
    tensors = (TensorMetadata("x", "FP32", stated),) if stated else ()
    signature = Signature(known[:1], known[:1], known[1]) if known else None
    contract = contract_of(ModelMetadata((), tensors, tensors), signature)
    assert (contract.signature.inputs[0].shape, contract.signature.max_batch_size) == (
        sample,
        limit,
    )
    given = np.zeros((1, *map(abs, sample)), "f4")
    request = contract.to_request({"x": given})
    assert request["x"].shape == sent
    assert contract.from_reply(request)["x"].shape == given.shape


@pytest.mark.parametrize("dtype", NUMPY_TYPES)
def test_every_type_survives_json_and_grpc(dtype):
    kind = NUMPY_TYPES[dtype].kind
    values = {"O": [b"", "é".encode()], "b": [True, False], "f": [0.1, np.nan, -np.inf]}.get(kind)
    values = values or [np.iinfo(NUMPY_TYPES[dtype]).min, np.iinfo(NUMPY_TYPES[dtype]).max]
    array = np.array([values], NUMPY_TYPES[dtype])
    body = wire.encode_json_request({"x": array}).replace(b'"inputs"', b'"outputs"')
    request, reply = service_pb2.ModelInferRequest(), service_pb2.ModelInferResponse()
    grpc_tensors.add_inputs(request, {"x": array})
    reply.outputs.add().ParseFromString(request.inputs[0].SerializeToString())
    reply.raw_output_contents.extend(request.raw_input_contents)
    for outputs in (wire.decode_json_reply(body)[1], grpc_tensors.outputs_of(reply)):
        np.testing.assert_array_equal(outputs["x"], array, strict=True)


@pytest.mark.parametrize(
    ("dtype", "data"),
    [("INT8", [300]), ("INT8", [0.5]), ("FP32", ["a"]), ("FP32", [{}]), ("FP32", []), ("?", [1])],
)
def test_values_that_contradict_their_tensor_are_damage(dtype, data):
    body = json.dumps({"outputs": [{"name": "x", "datatype": dtype, "shape": [1], "data": data}]})
    with pytest.raises(wire.MalformedError):
        wire.decode_json_reply(body.encode())
