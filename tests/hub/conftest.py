import uuid

import pytest

from mmdit_diffusers.hub import push


@pytest.fixture
def repo(hub, monkeypatch):
    """The id of a repo that does not exist yet."""
    monkeypatch.setattr(push, "RETRY_SECONDS", (0, 0, 0))
    return f"me/model_{uuid.uuid4().hex}"
