import os

import jax
import numpy as np
import pytest

# These take effect when JAX starts its backends, which no test module does on import.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def there(device):
    """JAX's default device for the test, on which its own matrix products are exact."""
    try:
        chosen = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("this JAX has no GPU support")
    with jax.default_device(chosen), jax.default_matmul_precision("highest"):
        yield chosen


@pytest.fixture
def put(there):
    return lambda values, dtype=None: jax.device_put(np.asarray(values, dtype), there)


@pytest.fixture
def wide():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def agree(there):
    """Compiles a function of hotloop's, and compares its results with those of JAX's own form."""

    def check(ours, dense, *arguments, tolerance=2e-5):
        compiled = jax.jit(ours).lower(*arguments).compile()
        assert 'custom_call_target="hotloop"' in compiled.as_text()
        assert "callback" not in compiled.as_text()
        got, wanted = compiled(*arguments), jax.jit(dense)(*arguments)
        for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
            assert (one.shape, one.dtype, one.device) == (other.shape, other.dtype, there)
            one, other = np.asarray(one, complex), np.asarray(other, complex)
            size = np.abs(np.nan_to_num(other)).max(initial=0)
            np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * size)
        return compiled.as_text()

    return check
