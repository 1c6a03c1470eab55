"""The command behind the headline figures still runs."""

import sys

from benchmarks import quality


def test_quality_prints_a_row_for_each_state(intact, train_file, test_file, monkeypatch, capsys):
    files = map(str, (intact, train_file, test_file, train_file))
    monkeypatch.setattr(sys, "argv", ["quality", *files, "seed=1 show=[unrepaired,final]"])
    quality.main()
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
    scores = {row[2].strip(): float(row[3]) for row in rows}
    assert list(scores) == ["intact", "unrepaired", "final"]
    assert scores["final"] > scores["unrepaired"]
