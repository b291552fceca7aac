import os
import re
import shutil

import pytest
from hypothesis import settings

# The same cases on every run, and no clock in a test.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

IN_CI = os.environ.get("CI") == "true"
# What .ci/tools can install only on Debian or with micromamba, and the tests that use it.
NEEDS = {
    "actionlint": r"action/.*actionlint",
    "chromium-headless-shell": r"clients/test_browsers|reports/test_page_in_a_browser",
    "gh": r"test_github_preset",
    "kube-apiserver": r"kube/test_api_server",
    "node24": r"(clients|languages)/.*node",
    "python313": r"(clients|core)/.*3_13",
    "runsc": r"runtimes/.*gvisor",
    "valkey-server": r"inspect/test_replicas|serve/test_budgets",
}


def pytest_collection_modifyitems(items):
    missing = {} if IN_CI else {name: it for name, it in NEEDS.items() if not shutil.which(name)}
    for item in items:
        for name, tests in missing.items():
            if re.search(tests, item.nodeid):
                item.add_marker(pytest.mark.skip(f"needs {name}; see docs/development.md"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report
