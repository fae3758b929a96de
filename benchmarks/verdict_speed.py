"""The whole `validate compare` command on 10,000 images, against two baselines.

One is the 20,000 bare FP32 forward passes. The other is a client that sends each model one image
at a time as JSON, timed on 500 images and scaled. Ratios are medians of five interleaved runs.
A first run simulates FP16; a repeat finds those errors in the cache.
"""

import os
import shutil
import statistics
import sys
import warnings

import common
import numpy as np
import torch
import tritonclient.http as triton

from triton_parity.serve import EmbeddedServer

LOOP_IMAGES = 500


def main() -> None:
    common.start()
    warnings.simplefilter("ignore")
    images = common.images()
    with common.repository() as repo:
        common.publish(repo, "_one", 0)
        model = torch.jit.load(repo / "pt/1/model.pt")

        def bare() -> None:
            with torch.inference_mode():
                for batch in torch.from_numpy(images).split(64) * 2:
                    model(batch)

        def loop() -> None:
            with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
                for image in images[:LOOP_IMAGES]:
                    for name in ("pt_one", "fp16_one"):
                        given = triton.InferInput("input__0", image.shape, "FP32")
                        given.set_data_from_numpy(image, binary_data=False)
                        asked = triton.InferRequestedOutput("output__0", False, class_count=10)
                        client.infer(name, [given], outputs=[asked]).as_numpy("output__0")

        def compare(*names: str) -> None:
            common.tool(
                "validate",
                "compare",
                *names,
                "--data",
                common.DATA,
                "--repo",
                repo,
                "--url",
                server.url,
            )

        def first_time(*names: str) -> None:
            shutil.rmtree(repo.parent / "cache", ignore_errors=True)
            compare(*names)

        with EmbeddedServer(repo) as server:
            os.environ["TRITON_PARITY_CACHE"] = str(repo.parent / "cache")
            jobs = {
                "bare": bare,
                "first": lambda: first_time("pt", "fp16"),
                "repeat": lambda: compare("pt", "fp16"),
                "loop": loop,
                "unbatched": lambda: first_time("pt_one", "fp16_one"),
            }
            runs = []
            for _ in range(common.runs()):
                run = {name: common.seconds(job) for name, job in jobs.items()}
                run["loop"] *= len(images) / LOOP_IMAGES
                print(", ".join(f"{name} {value:.1f} s" for name, value in run.items()), flush=True)
                runs.append(run)

    def ratio(one: str, other: str) -> float:
        return statistics.median(run[one] / run[other] for run in runs)

    met = []
    for run_name in ("first", "repeat"):
        met.append(
            common.verdict(f"{run_name} run / bare passes", ratio(run_name, "bare"), most=1.5)
        )
        met.append(common.verdict(f"loop / {run_name} run", ratio("loop", run_name), least=10))
    print(
        f"unbatched: {ratio('unbatched', 'bare'):.2f} times bare, "
        f"loop / it {ratio('loop', 'unbatched'):.2f}"
    )
    sys.exit(not np.all(met))


if __name__ == "__main__":
    main()
