import numpy as np
import pytest

from betajax.data.frames import Schema
from experiments import report
from experiments.applications import credit, frames, general, medical, tables


def test_reading_codes_and_gaps(tmp_path):
    path = tmp_path / "table.data"
    path.write_text("b,00202,1.5,+\n?,?,2,-\na 7 3 +\n\n")
    x, y = tables.as_numbers(frames.read_table(path))
    np.testing.assert_array_equal(x, [[1, 202, 1.5], [np.nan, np.nan, 2], [0, 7, 3]])
    assert y.tolist() == ["+", "-", "+"]


def test_test_rows_do_not_shape_the_training_rows():
    x = np.r_[np.arange(19.0), 1e6][:, None]
    splits = list(tables.folds(tables.Table(x, np.arange(20) % 2)))
    # In the one fold that holds the outlier out, the training rows still fill [0, 1].
    assert sum(np.median(train.x) > 0.1 for train, _ in splits) == 1
    assert all(((test.x >= 0) & (test.x <= 1)).all() for _, test in splits)


def test_redundant_columns_are_dropped():
    rng = np.random.default_rng(0)
    number, fine, coin = rng.integers(0, 4, 100), rng.random(100), rng.integers(0, 2, 100)
    x = np.c_[number > 0, fine, number, coin, 3 - number]
    np.testing.assert_array_equal(tables.DropRedundant().fit_transform(x), x[:, 1:4])


def test_dither_fills_the_cells():
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 4, (2000, 1))
    train, test = tables.dither(levels[:1500] / 3, levels[1500:] / 3, rng)
    values = np.r_[train, test]
    assert len(np.unique(train)) == len(train)
    assert ((values > 0) & (values < 1)).all()
    assert np.abs(values - (levels + 0.5) / 4).max() == pytest.approx(1 / 8, abs=0.003)


def test_tables_and_figure():
    measures = (tables.CLUSTERING, tables.LIKELIHOOD, tables.ACCURACY)
    findings = [(measure, "Beta", value) for measure in measures for value in (0.2, 0.4)]
    results = {"one": tables.collect(findings)}
    assert "| Beta | 0.300 ± 0.141 | 0.300 |" in tables.format_tables(results)[0]
    assert len(tables.draw(results).axes) == len(measures)


def test_missing_files(tmp_path, capsys):
    assert list(medical.load(tmp_path)) == ["Wisconsin diagnostic"]
    assert "UCI" in capsys.readouterr().out
    with pytest.raises(report.MissingDataError, match="UCI"):
        credit.load(tmp_path)


def test_shapes_of_the_public_tables(data_dir):
    shapes = [table.x.shape for table in (medical.load(data_dir) | credit.load(data_dir)).values()]
    assert shapes == [(569, 30), (699, 9), (270, 13), (306, 3), (690, 15), (690, 14), (1000, 20)]
    assert sum(table.x.shape[1] for table in general.load(data_dir).values()) == 188


def test_every_public_frame_is_read_as_it_comes(data_dir):
    found = [frames.load(name, data_dir) for name in frames.NAMES]
    schemas = [Schema.of(table.x, None, most=1000) for table in found]
    assert sum(len(table.y) for table in found) == 17_431
    assert [schemas[frames.NAMES.index(name)].numeric.sum() for name in ("crx", "zoo")] == [6, 1]
