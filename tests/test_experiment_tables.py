import numpy as np
import pytest

from betajax.data.frames import Schema
from experiments import report
from experiments.applications import credit, frames, medical, tables


def test_reading_codes_and_missing_values(tmp_path):
    path = tmp_path / "table.data"
    path.write_text('b,00202,1.5,+\n?,?,2,-\n"a ", 7, 3, +\n,,,\n\n')
    x, y = frames.read_table(path)
    np.testing.assert_array_equal(x.iloc[:, 1:], [[202, 1.5], [np.nan, 2], [7, 3]])
    assert x.iloc[:, 0].fillna("").tolist() == ["b", "", "a"]
    assert y.tolist() == ["+", "-", "+"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("x;y\n1;a\n", "no column 'y'"),
        ("x,y\n1,a\n2,b\n3,\n", "no label in row 2"),
        ("x,y\ncm,a\n" + "1,b\n" * 5, "'cm' among the numbers"),
    ],
)
def test_a_misshapen_file_is_refused(tmp_path, text, complaint):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        frames.read_table(path, "y")


def test_dither_fills_the_cells():
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 4, (2000, 1)) / 3
    values = tables.dither(levels, rng)
    assert len(np.unique(values)) == len(values)
    assert np.abs(values - levels).max() == pytest.approx(1 / 6, abs=0.003)


def test_tables_and_figure():
    measures = (tables.CLUSTERING, tables.LIKELIHOOD, tables.ACCURACY)
    findings = [(measure, "Beta", value) for measure in measures for value in (0.2, 0.4)]
    results = {"one": tables.collect(findings)}
    assert "| one | 0.300 |" in tables.format_tables(results)[0]
    assert len(tables.draw(results).axes) == len(measures)


def test_missing_files(tmp_path, capsys):
    assert list(medical.load(tmp_path)) == ["Wisconsin diagnostic"]
    assert "UCI" in capsys.readouterr().out
    with pytest.raises(report.MissingDataError, match="UCI"):
        credit.load(tmp_path)


def test_shapes_of_the_public_tables(data_dir):
    shapes = [table.x.shape for table in (medical.load(data_dir) | credit.load(data_dir)).values()]
    assert shapes == [(569, 30), (699, 9), (270, 13), (306, 3), (690, 15), (690, 14), (1000, 20)]


def test_every_public_frame_is_read_as_it_comes(data_dir):
    found = [frames.load(name, data_dir) for name in frames.NAMES]
    schemas = [Schema.of(table.x, None, most=1000) for table in found]
    assert sum(len(table.y) for table in found) == 17_431
    assert [schemas[frames.NAMES.index(name)].numeric.sum() for name in ("crx", "zoo")] == [6, 1]


def test_a_row_of_totals_is_no_taxon(tmp_path):
    path = tmp_path / "counts" / "Twins.csv"
    path.parent.mkdir()
    path.write_text(taxa := "Taxa,a,b\nx,1,0\ny,2,7\nz,3,4\n")
    np.testing.assert_array_equal(frames.load_twins(tmp_path), [[1, 2, 3], [0, 7, 4]])
    path.write_text(taxa + "Total,6,11\n")
    with pytest.raises(ValueError, match="row of totals"):
        frames.load_twins(tmp_path)
