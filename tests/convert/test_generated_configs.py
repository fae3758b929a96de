"""Every config that we generate loads and answers on the real server."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from triton_parity import convert, validate
from triton_parity.convert import QueuePolicy, ServingOptions, TimeoutAction
from triton_parity.core import TensorSpec
from triton_parity.core.datasets import synthetic
from triton_parity.runtime.local import open_runner
from triton_parity.serve import EmbeddedServer, connect


class Echo(torch.nn.Module):
    def forward(self, *inputs):
        return [
            *(x.clone() for x in inputs),
            inputs[0].reshape(inputs[0].size(0), -1).float().sum(1),
        ]


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.sampled_from([1, 3, 5, -1]), max_size=3)))
    dtype = draw(
        st.sampled_from(["FP32", "FP16", "FP64", "INT64", "INT32", "INT8", "UINT8", "BOOL"])
    )
    return TensorSpec("", dtype, shape, ((1, 6),) * shape.count(-1))


@st.composite
def cases(draw):
    limit = draw(st.sampled_from([0, 1, 4]))
    options = {
        "device": st.sampled_from(["cpu", "auto"]),
        "warmup": st.just(True),
        "response_cache": st.booleans(),
        "serve_versions": st.just(2),
        "parameters": st.just(
            {"INTRA_OP_THREAD_COUNT": "1", "DISABLE_OPTIMIZED_EXECUTION": "true"}
        ),
    }
    if limit:
        policy = st.builds(
            QueuePolicy,
            st.sampled_from(TimeoutAction),
            st.sampled_from([0, 10**8]),
            st.booleans(),
            st.integers(0, 9),
        )
        options |= {
            "queue_delay_microseconds": st.just(100),
            "preferred_batch_sizes": st.just((limit,)),
        }
        if draw(st.booleans()):
            options |= {"preserve_ordering": st.just(True)}
        else:
            options |= {
                "priority_levels": st.just(2),
                "queue_policies": st.dictionaries(st.integers(0, 2), policy),
            }
    chosen = {
        name: draw(value)
        for name, value in options.items()
        if draw(st.booleans()) or name == "priority_levels"
    }
    return draw(st.lists(tensors(), min_size=1, max_size=2)), limit, ServingOptions(**chosen)


@pytest.mark.acceptance
def test_generated_configs_load_and_answer(real_server, tmp_path):
    artifacts = []

    @settings(max_examples=16, phases=[Phase.generate])
    @given(cases())
    def publish(case):
        inputs, limit, options = case
        name = f"m{len(artifacts)}"
        artifacts.append(
            convert.trace(
                Echo(),
                input_shape=inputs,
                max_batch_size=limit,
                serving=options,
                name=name,
                repo=tmp_path,
            )
        )

    publish()
    assert validate.lint(tmp_path) == []
    for group in (artifacts[:8], artifacts[8:]):
        with EmbeddedServer(tmp_path, models=[each.name for each in group]) as server:
            for artifact in group:
                signature = artifact.signature
                inputs = synthetic.random_inputs(
                    signature.inputs, signature.batch_limit, fractions=(0.5, 1)
                )
                with connect(artifact.name, server.url, repo=tmp_path) as model:
                    served = model.run(inputs)
                np.testing.assert_equal(served, open_runner(artifact).run(inputs))
                for sent, answer in zip(inputs.values(), served.values(), strict=False):
                    np.testing.assert_array_equal(answer, sent, strict=True)
