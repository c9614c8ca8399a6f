import jax
import pytest

from laws.ways import WAYS


def _param(way):
    # One worker takes all the laws of a way, so that they share its programs.
    return pytest.param(way, id=way.id, marks=[pytest.mark.xdist_group(way.id), *[pytest.mark.slow] * way.is_slow])


@pytest.fixture(scope="package", params=[_param(way) for way in WAYS])
def way(request):
    with jax.enable_x64(request.param.x64), request.param.route():
        yield request.param
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Here programs outlive a module, and `way` releases them."""


def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(item.callspec.params["way"].has(*mark.args) for mark in item.iter_markers("needs"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
