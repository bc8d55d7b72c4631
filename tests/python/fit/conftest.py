from types import SimpleNamespace

import numpy as np
import pytest

from hotloop import fit, to_device, to_host


@pytest.fixture
def curve_fit(device):
    """`fit.curve_fit` on the device, from NumPy's arrays and back to them."""

    def there(value):
        if type(value) is tuple:
            return tuple(map(there, value))
        return (
            to_device(value, device) if device != "cpu" and getattr(value, "ndim", 0) > 1 else value
        )

    def run(model, x, y, p0, **options):
        y = y if device == "cpu" else to_device(np.asarray(y), device)
        options = {name: there(value) for name, value in options.items()}
        result = fit.curve_fit(model, there(x), y, there(p0), **options)
        fields = {name: to_host(value) for name, value in vars(result).items()}
        return SimpleNamespace(**fields, ok=to_host(result.ok))

    return run
