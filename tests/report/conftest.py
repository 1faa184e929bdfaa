import pytest


@pytest.fixture
def tab(chromium):
    """After each test, the page must have logged nothing and asked for nothing."""
    from tests.report.tab import Tab

    tab = Tab(chromium)
    chromium.get("about:blank")
    tab.requests(), chromium.get_log("browser")
    yield tab
    assert chromium.get_log("browser") == []
    assert tab.requests() == tab.opened
