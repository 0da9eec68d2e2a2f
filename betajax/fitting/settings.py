"""Every number that tunes accelerated EM and the search. Gains and losses are in nats.

They are read when a program is compiled. `experiments/benchmarks/ablation.py` turns the parts of
the search off, one at a time, to show what each is worth.
"""


class EM:
    """How one run of EM steps, stops and is judged."""

    # Acceleration
    n_secants = 12  # The length of the L-BFGS memory.
    max_extrapolation = 2.0  # How far any one coordinate may go beyond the EM step.
    min_curvature = 0.2  # Powell's damping acts below this share of the expected curvature.
    backtrack = 0.3  # The factor by which a rejected step is shortened.

    # Stopping
    confirming_steps = 3  # A reason to stop must hold on this many steps in a row.
    steps_after_collapse = 20  # For the other components to settle, unless a sound run is known.
    min_step_length = 1e-3  # A run has stalled if an EM step fails even at this length.
    max_rate = 0.9999  # The slowest convergence that Aitken's estimate assumes.
    last_gain_share = 0.25  # The remaining gain is taken to be at least this share of the last.
    abandon_factor = 100.0  # A trial ends if this multiple of its remaining gain is not enough.
    work_per_stretch = 2e8  # The multiplications between two pauses of an eager fit, about 0.1 s.
    work_per_thread = 4e6  # An eager pass is cut into parts of at least this much, for the cores,
    work_per_level = 1500  # plus this much for each level of a rounded column in each component,
    max_parts = 64  # and into at most so many.

    # Degeneracy. Distances are between unconstrained coordinates.
    empty_count = 0.05  # A component with less than this many rows is empty.
    tiny_count = 2.5  # One with fewer rows may only fit noise, so the search proposes none.
    copy_distance = 1e-4  # A component this near to another is a copy of it.
    saddle_distance = 0.1  # A warm start that ends with two this near may be at a saddle point.
    pooling_distance = 1e-3  # EM runs again if pooling a scarce column moves a coordinate so far.
    redundant_gain = 0.002  # A pair that gains less than this over its merger is one component.
    restart_gain = 0.1  # A search must gain this much to replace a warm start that is as sound.


class SEARCH:
    """How the search summarises the data, proposes starts and ends."""

    # Bins, for rows on a line
    min_binned_rows = 384  # Up to this many rows are searched as they are.
    n_bins = ((0, 256), (2**14, 512), (2**17, 1024))  # Above so many rows, so many bins.
    faithful_tol_factor = 0.1  # On bins, or on all the rows, the maximum is often the answer.

    # Subsamples, for other rows
    rows_per_component = 256  # The size of the first subsample, from one block to `cheap_rows`.
    cheap_rows = 2**14
    first_slack = 1.3  # Data up to this many times that size is used whole.
    max_second_rows = 2**16  # The limits on the second subsample: its rows,
    max_second_size = 2**20  # and its rows × components.
    whole_data_slack = 1.6  # Data up to this many times that size is used whole.
    labelled_share = 0.25  # The share of a subsample that is set aside for rows with labels.
    subsample_tol = 0.02  # Its maximum is many nats from the data's, so rough runs will do.

    # Starts
    max_dimensions = 32  # Beyond this, starts work on the leading principal components,
    pca_steps = 8  # found by this many steps of subspace iteration,
    wide_pca_steps = 40  # or this many if there are more columns than rows.
    k_means_period = 4  # One fresh start in so many is from k-means++. The others are scattered.
    narrowest_set = 0.02  # The least variance of a scattered set, as a share of the greatest.

    # Swaps
    split_sharpness = 3.0  # The slope of the soft cut of a split, per standard deviation.
    n_insertions = 24  # The neighbourhoods tried as a new component, for the cheapest families.
    insertion_widths = (2**-7, 1.0)  # Their variances, relative to the component around them.
    outlier_power = 3  # Half are centred on rows drawn by this power of their excess distance.
    partial_steps = 3  # The steps of partial EM by which each move is fitted.
    gain_factor = 3.0  # A swap is declined if its merge loses more than this multiple of its gain,
    gain_slack = 30.0  # plus this much.
    distinct_loss = 0.3  # Components are distinct if every merge loses this much per row of one.

    # Ending the search
    trial_iterations = 300  # The most iterations of a trial. The best run then goes on.
    min_gain = 0.03  # A trial must gain this much to replace the best run.
    same_maximum = 0.09  # Two runs whose objectives differ by less have found the same maximum.
    progress = 0.3  # A gain of this much renews the patience,
    subsample_progress = 3.0  # or on a subsample this much, since smaller gains are noise there.
    patience_per_component = 4  # The runs in a row that may fail to make progress,
    patience_range = (4, 32)  # within these limits. That is then cut above `cheap_rows`,
    binned_patience = (1.5, 2.25)  # and on bins multiplied by a factor that grows with the rows.
    trials_per_component = 8  # The most trials beyond `n_init` and twice the patience.
    confirmations = 4  # The scattered starts that must reach a maximum to confirm it,
    binned_confirmations = 6  # or this many on bins of large data, where a miss costs more.

    # Overparametrised data
    wide_parameters = 32  # Components have more parameters, and in all half as many as rows.
    small_penalty = 0.5  # One of n rows gains about this / (n − 1) per parameter from noise.
    kept_shares = (0.02, 0.12)  # A restart is fitted to a share of the rows in this range.
    clear_responsibility = 0.8  # It anneals if the largest responsibilities average less,
    annealing_steps = 150  # for this many steps,
    first_powers = (0.42, 0.58)  # at an inverse temperature that rises from this range
    last_power = 0.9  # to this value.
    annealed_cost = 3  # The plain restarts that an annealed one counts as.
    max_annealed_trials = 200
