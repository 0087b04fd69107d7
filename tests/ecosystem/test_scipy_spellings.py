import numpy as np
import pytest
import scipy.special

import nonlin as nl


@pytest.mark.parametrize("name", ["expit", "log_expit", "logit", "softplus", "softmax", "log_softmax", "logsumexp"])
def test_scipys_names_have_its_defaults(name):
    x = np.random.default_rng(0).uniform(0, 1, (3, 4))
    np.testing.assert_allclose(nl.get(name, source="scipy")(x), getattr(scipy.special, name)(x), rtol=1e-14)
