"""Serves a small network with the real kserve or mlserver package, on loopback only.

Usage: python oip_server.py kserve|mlserver WEIGHTS.npz HTTP_PORT GRPC_PORT

It runs in an environment that has that package and numpy, and neither torch nor triton-parity.
"""

import asyncio
import sys

import numpy as np

PACKAGE, WEIGHTS = sys.argv[1], dict(np.load(sys.argv[2]))
HTTP_PORT, GRPC_PORT = map(int, sys.argv[3:])
HOST = "127.0.0.1"
INPUTS = [{"name": "pixels", "datatype": "FP32", "shape": [-1, 3, 8, 8]}]
OUTPUTS = [{"name": "scores", "datatype": "FP32", "shape": [-1, 5]}]


def forward(x):
    hidden = np.maximum(x.reshape(len(x), -1) @ WEIGHTS["1.weight"].T + WEIGHTS["1.bias"], 0)
    return hidden @ WEIGHTS["3.weight"].T + WEIGHTS["3.bias"]


def raises(x):
    raise RuntimeError("the weights are missing")


def small(x):
    if len(x) > 4:
        raise ValueError("4 samples at most")
    return forward(x)


# `pt` states no inputs or outputs, which is the default of both packages.
MODELS = {
    "pt": forward,
    "sound": forward,
    "small": small,
    "bgr": lambda x: forward(x[:, ::-1]),
    "leaky": lambda x: forward(x + 0.2 * (x.mean(0) - x)),
    "nan": lambda x: forward(x) * np.float32("nan"),
    "raises": raises,
}


async def serve_kserve():
    import grpc
    import kserve
    from kserve.protocol.dataplane import DataPlane
    from kserve.protocol.grpc import grpc_predict_v2_pb2_grpc, interceptors, servicer
    from kserve.protocol.model_repository_extension import ModelRepositoryExtension
    from kserve.protocol.rest.server import RESTServer

    class Model(kserve.Model):
        async def get_input_types(self):
            return [] if self.name == "pt" else INPUTS

        async def get_output_types(self):
            return [] if self.name == "pt" else OUTPUTS

        async def predict(self, payload, headers=None):
            scores = MODELS[self.name](payload.inputs[0].as_numpy())
            output = kserve.InferOutput("scores", list(scores.shape), "FP32")
            output.set_data_from_numpy(scores, binary_data=False)
            return kserve.InferResponse(payload.id or "1", self.name, [output])

    registry = kserve.ModelRepository()
    for name in MODELS:
        model = Model(name)
        model.ready = True
        registry.update(model)
    plane, extension = DataPlane(registry), ModelRepositoryExtension(registry)
    # kserve.ModelServer listens on every interface, so its two servers are put together here.
    rpc = grpc.aio.server(interceptors=[interceptors.ExceptionToStatusInterceptor()])
    grpc_predict_v2_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(
        servicer.InferenceServicer(plane, extension), rpc
    )
    rpc.add_insecure_port(f"{HOST}:{GRPC_PORT}")
    await rpc.start()
    rest = RESTServer("kserve.model_server:app", plane, extension, HTTP_PORT)
    rest.config.host = HOST
    await rest.start()


def mlserver_model():
    from mlserver import MLModel, types
    from mlserver.codecs import NumpyCodec

    class Model(MLModel):
        async def predict(self, payload):
            function = MODELS["bgr" if self.version == "2024-01-old" else self.name]
            scores = function(NumpyCodec.decode_input(payload.inputs[0]))
            outputs = [NumpyCodec.encode_output("scores", scores)]
            return types.InferenceResponse(model_name=self.name, outputs=outputs)

    return Model


async def serve_mlserver():
    from mlserver import MLServer, ModelSettings, Settings

    def settings_of(name, version):
        stated = {} if name == "pt" else {"inputs": INPUTS, "outputs": OUTPUTS}
        parameters = {"version": version}
        return ModelSettings(
            name=name, implementation="__main__.Model", parameters=parameters, **stated
        )

    models = [settings_of(name, None if name == "pt" else "v1.2-rc") for name in MODELS]
    settings = Settings(
        host=HOST,
        http_port=HTTP_PORT,
        grpc_port=GRPC_PORT,
        metrics_endpoint=None,
        tracing_server=None,
        parallel_workers=0,
        debug=False,
    )
    await MLServer(settings).start([*models, settings_of("sound", "2024-01-old")])


if PACKAGE == "mlserver":
    Model = mlserver_model()
asyncio.run(serve_kserve() if PACKAGE == "kserve" else serve_mlserver())
