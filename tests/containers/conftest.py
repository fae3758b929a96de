import os

import pytest
from images import INDEX, TAG, build_images
from private_engine import Engine, private_engine


@pytest.fixture(scope="session")
def engine(request, tmp_path_factory):
    """A private engine with our own images, or with --ngc-images, this machine's and NVIDIA's."""
    if tag := request.config.getoption("--ngc-images"):
        yield Engine((), os.environ | {"NGC_TAG": tag})
        return
    with private_engine() as private:
        build_images(private, tmp_path_factory.mktemp("images"))
        yield Engine(private.prefix, private.variables | {"NGC_TAG": TAG, "PIP_INDEX_URL": INDEX})


@pytest.fixture
def own_images(request):
    """For a test that counts on what our own images hold, or on having no GPU."""
    if request.config.getoption("--ngc-images"):
        pytest.skip("needs the images that the tests build")


@pytest.fixture(autouse=True)
def nothing_is_left(engine):
    """Every test ends with no container and no network of the tool's projects."""

    def present():
        named = ("--quiet", "--filter", "name=triton-parity")
        containers = engine.docker("ps", "--all", *named).split()
        return {*containers, *engine.docker("network", "ls", *named).split()}

    before = present()
    yield
    assert present() == before
