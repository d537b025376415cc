"""What makes a check fail."""

import pytest
import torch

from ds_moe_npu.cli.doctor import Report, Result, checks
from ds_moe_npu.kernels import choose

PLAIN = choose("cpu", "torch")[0]
EXPECTED = [torch.tensor([100.0, 0.0]), torch.tensor([5000])]


def judge(run, ranks=1, rank=0):
    site = checks.Site(torch.device("cpu"), PLAIN, PLAIN, ranks, rank)
    result = checks._judge(site, checks.Check("sample", run, lambda: EXPECTED), Result("sample", "float32", 1e-3))
    return checks._worst(site, result)


@pytest.mark.parametrize(
    ("run", "failure"),
    [
        (lambda: [EXPECTED[0] + 0.05, EXPECTED[1]], ""),
        (lambda: [EXPECTED[0] + 0.2, EXPECTED[1]], "wrong values"),
        (lambda: [EXPECTED[0], EXPECTED[1] + 1], "wrong values"),
        (lambda: [EXPECTED[0] * torch.nan, EXPECTED[1]], "NaN or infinity"),
        (lambda: [EXPECTED[0].half(), EXPECTED[1]], "wrong shape or dtype"),
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
    ],
)
def test_verdict(run, failure):
    report = Report({"torch": "2"}, results=[judge(run)])
    assert report.results[0].failure == failure
    assert report.failure() == ("These checks failed: sample." if failure else "")
    assert (f"FAILED: {failure}" if failure else "All 1 checks passed") in report.as_text()


def _wrong_on_the_last_rank():
    rank = torch.distributed.get_rank()
    return judge(lambda: [EXPECTED[0] + rank, EXPECTED[1]], 2, rank).failure


def test_every_rank_hears_of_a_failure_on_one(ranks):
    assert ranks(2, _wrong_on_the_last_rank) == ["wrong values on rank 1"] * 2
