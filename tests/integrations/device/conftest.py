import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compiles(request):
    """These programs are small, and most of their time is XLA's optimizer. test_jax.py keeps it."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", request.path.name != "test_jax.py")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
