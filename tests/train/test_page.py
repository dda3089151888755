from pathlib import Path

from tests.train.page import examples


def test_some_test_runs_each_example_of_the_page():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert len(examples()) > 1
    assert [heading for heading, _ in examples() if f'run_example("{heading}"' not in tests] == []
