import numpy as np
import pytest
import scipy.special

import nonlin as nl


@pytest.mark.parametrize(
    "name", ["expit", "log_expit", "logit", "softplus", "softmax", "log_softmax", "logsumexp", "erf", "ndtr"]
)
def test_scipys_names_have_its_defaults(name):
    x = np.random.default_rng(0).uniform(0, 1, (3, 4))
    np.testing.assert_allclose(nl.get(name, source="scipy")(x), getattr(scipy.special, name)(x), rtol=1e-14)


@pytest.mark.filterwarnings("error")
def test_the_manuals_recipe_for_weights_ignores_an_entry_of_weight_zero():
    x, w = np.array([1.0, np.inf, 2.0, np.nan]), np.array([2.0, 0, 0.5, 0])
    ours = nl.logsumexp(x, None, bias=np.log(np.where(w > 0, w, 1)), where=w > 0)
    assert ours == pytest.approx(scipy.special.logsumexp(x, b=w))
