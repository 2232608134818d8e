import pytest
import torch


@pytest.fixture
def no_fallback(caplog):
    yield
    assert not [x.message for x in caplog.get_records("call") if "takes over" in x.message]


@pytest.fixture
def poisoned(monkeypatch):
    """Memory starts as NaN, or as an index far out of range. A graph refills it so at each replay."""

    def spoiling(make):
        def spoiled(*args, **kwargs):
            made = make(*args, **kwargs)
            return made.fill_(torch.nan if made.is_floating_point() else torch.iinfo(made.dtype).max)

        return spoiled

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, spoiling(getattr(owner, name)))
