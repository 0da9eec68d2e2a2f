"""The parts of their docstrings that the mixture estimators share."""

import inspect

_SECTIONS = {
    "parameters": """
n_components : int or "auto", default 1
    The number of components, K. With "auto", K = 1, 2, … are tried until three in a row fail to
    improve `criterion`.
criterion : {"mml", "bic", "aic", "icl", "laplace", "cv"}, default "mml"
    What "auto" minimises.
max_components : int, default 32
    The largest K that "auto" tries.
n_init : int, default 2
    The starts that the search begins with. It adds more while the best maximum is in doubt.
tol : float, default 1e-3
    A fit stops when the estimated remaining gain in total log-likelihood is below this.
max_iter : int, default 1000
    The most passes over the data in one run of EM.
accelerate : bool, default True
    False gives textbook EM.
weight_kind : {"auto", "frequency", "relative"}, default "auto"
    How sample weights count. "auto" takes them for frequencies if all are whole numbers.
weight_concentration_prior : float ≥ 1, optional
    The concentration of a symmetric Dirichlet prior on the weights.
shape_prior : (float, float), optional
    The shape and the rate of a Gamma prior on every shape.
init : Mixture, optional
    A mixture to start from.
fixed : array_like of bool, shape (K,), optional
    The components of `init` whose parameters stay as they are.
warm_start : bool, default False
    Start from the previous fit, if it has the right number of components.
random_state : int, RandomState or None
verbose : int, default 0
    If positive, show a progress bar.""",
    "recording": """
bounds : array_like, shape (2,) or (d, 2), optional
    The range of the data, by default [0, 1].
resolution : float or array_like, shape (d,), optional
    The step to which values were rounded, or 0 if they are exact. By default the ties show it.
cells : Cells, optional
    The result of `betajax.find_cells`, to use instead of `bounds` and `resolution`.""",
    "no recording": """
bounds, resolution, cells : None
    They do not apply to counts.""",
    "attributes": """
mixture_ : Mixture
    The fitted model, for the functions of `betajax`.
n_components_ : int
weights_ : ndarray, shape (K,)
means_ : ndarray, shape (K, d)
    In the units of the data. For counts they are the mean proportions.
status_ : Status
converged_ : bool
n_iter_ : int
log_likelihood_ : float
    The total over the training data.
lower_bound_ : float
    Its mean per row, as in `GaussianMixture`.
log_likelihood_history_ : ndarray, shape (n_iter_,)
selection_ : Selection or None
    With "auto", every candidate's fit and criteria.
n_features_in_, feature_names_in_
    As in scikit-learn.""",
}


def complete_docstring(docstring: str) -> str:
    """Replace each line such as ``{parameters}`` by the section of that name."""
    docstring = inspect.cleandoc(docstring)
    for name, text in _SECTIONS.items():
        docstring = docstring.replace(f"{{{name}}}", text.strip())
    return docstring
