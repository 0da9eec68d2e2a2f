"""Every number that tunes accelerated EM and the search. Gains and losses are in nats."""


class EM:
    """How one run of EM steps, stops and is judged."""

    # Acceleration
    n_secants: int = 12
    """The length of the L-BFGS memory."""
    max_extrapolation: float = 2.0
    """How far any one coordinate may go beyond the EM step."""
    min_curvature: float = 0.2
    """Powell's damping acts where the curvature is below this share of the expected one."""
    backtrack: float = 0.3
    """The factor by which a rejected step is shortened."""

    # Stopping
    min_step_length: float = 1e-3
    """A run has stalled if an EM step fails even at this share of its length."""
    max_rate: float = 0.9999
    """The slowest linear convergence that the estimate of the remaining gain assumes."""
    last_gain_share: float = 0.25
    """The remaining gain is taken to be at least this share of the last one."""
    confirming_steps: int = 3
    """A reason to stop must hold on this many steps in a row."""
    steps_after_collapse: int = 20
    """After a collapse the other components get this many steps, unless a sound run is known."""
    abandon_factor: float = 100
    """A trial is abandoned if this many times its remaining gain would not reach the best run."""

    # Degeneracy, by the distance between unconstrained coordinates or by the likelihood
    empty_count: float = 0.05
    """A component with less than this many rows is empty."""
    tiny_count: float = 2.5
    """A component of fewer rows may only fit noise, so the search proposes none."""
    copy_distance: float = 1e-4
    """A component this near to another is a copy of it."""
    saddle_distance: float = 0.1
    """A warm start that converges with two components this near may sit on a saddle point."""
    pooling_distance: float = 1e-3
    """EM runs again if pooling the scarce values of a column moves a coordinate this far."""
    redundant_gain: float = 0.002
    """A pair that gains less than this over its merger is one component."""
    restart_gain: float = 0.1
    """A fresh search must gain this much to replace a warm start that is as sound."""

    work_per_stretch: float = 2e8
    """The multiplications between two pauses of an eager fit: about a tenth of a second."""


class SEARCH:
    """How the search summarises the data, proposes starts and ends."""

    # The summary
    min_binned_rows: int = 384
    """Up to this many rows on a line are searched as they are."""
    n_bins: tuple[tuple[int, int], ...] = ((0, 256), (2**14, 512), (2**17, 1024))
    """Pairs of a number of rows and the bins that data with more rows gets."""
    rows_per_component: int = 256
    """The first subsample has this many rows per component, from one block to `cheap_rows`."""
    cheap_rows: int = 2**14
    """On a larger summary the search is less patient. On bins of more rows it is more so."""
    max_second_rows: int = 2**16
    max_second_cells: int = 2**20
    """The limits on the second subsample's rows, and on its rows × components."""
    whole_data_slack: float = 1.6
    """Data up to this many times the second subsample is used whole, which removes its noise."""
    labelled_share: float = 0.25
    """The share of a subsample that is set aside for rows with labels."""
    subsample_tol: float = 0.02
    """A subsample's optimum is many of its own nats from the data's, so rough runs will do."""
    binned_tol_factor: float = 0.1
    """Bins stand for the data so well that their optimum is often the answer."""

    # The embedding
    max_dimensions: int = 32
    """Beyond this, starts work on the leading principal components."""
    pca_steps: int = 8
    wide_pca_steps: int = 40
    """The steps of subspace iteration: as a rule, and with more columns than rows."""

    # Fresh starts
    styles: tuple[str, ...] = ("k-means", "background", *["scattered"] * 4)
    """The kinds of fresh start, in the order in which they take turns."""
    seed_candidates: int = 4
    """The rows among which greedy k-means++ chooses each centre."""
    lloyd_steps: int = 4
    narrowest_set: float = 0.02
    """The least variance of a scattered set on a line, as a share of the greatest."""

    # Split and merge
    swaps: bool = True
    shortlist: int = 8
    """The most components that are considered for a merge, and for a split."""
    split_axis_steps: int = 5
    """The power iterations that find the axis along which a component is split."""
    split_noise: float = 4
    """The range of the noise in the ranking of components for a split, in standard errors."""
    split_sharpness: float = 3
    """The slope of the soft cut between the halves, per standard deviation."""
    n_insertions: int = 24
    """The neighbourhoods that are tried as a new component, for the cheapest families."""
    insertion_widths: tuple[float, float] = (2**-7, 1)
    """The range of their squared widths per dimension, relative to the component around them."""
    outlier_power: float = 3
    """Half of them are centred on rows drawn by this power of their excess squared distance."""
    partial_steps: int = 3
    """The steps of partial EM by which each move is fitted."""
    newton: bool = True
    baseline: bool = True
    noise_per_failure: float = 3
    max_noise: float = 20
    """After failed trials, noise of this size in the moves' scores gives others a turn."""

    # Ending the search
    trial_iterations: int = 300
    """The most iterations of one trial. The best run then goes on to `max_iter`."""
    min_gain: float = 0.03
    """A trial must gain this much to replace the best run."""
    same_maximum: float = 0.09
    """Two runs whose objectives differ by less have found the same maximum."""
    progress: float = 0.3
    subsample_progress: float = 3
    """The gains that renew the patience. On a subsample, smaller ones are noise."""
    patience_per_component: int = 3
    patience_range: tuple[int, int] = (4, 24)
    """The runs in a row that may fail to make progress."""
    binned_patience: tuple[float, float] = (2, 3)
    """The range of the factor on that patience for bins, which grows with the rows."""
    trials_per_component: int = 8
    """No search makes more trials than this per component, beyond twice its patience."""
    gain_factor: float = 3
    gain_slack: float = 30
    """A swap is run if its merge loses less than `gain_factor` × its gain + `gain_slack`."""
    small_count: float = 30
    """It is also run if a component has fewer rows, since such a one has many maxima."""
    distinct_loss: float = 0.3
    """Components are distinct if every merge loses this much per row of an average component."""
    confirmations: int = 3
    binned_confirmations: int = 6
    """The scattered starts that must reach a maximum of overlapping components to confirm it."""

    # Overparametrised data, where each row holds its component in place
    wide_parameters: int = 32
    """Data counts as such if components have more parameters, and in all half as many as rows."""
    small_penalty: float = 0.5
    """A component of n rows gains about this / (n − 1) per parameter by fitting noise."""
    annealing_steps: int = 150
    first_powers: tuple[float, float] = (0.42, 0.58)
    last_power: float = 0.9
    """The inverse temperature rises from a draw in the first range to the last value."""
    kept_shares: tuple[float, float] = (0.02, 0.12)
    """The range of the share of the rows on which a subsample restart is fitted."""
    clear_responsibility: float = 0.8
    """A restart is annealed if the largest responsibilities average less, at the least power."""
    annealed_cost: int = 3
    """The subsample restarts that one annealed start counts as."""
    max_annealed_trials: int = 200
