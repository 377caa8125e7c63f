"""How the page is served."""

import re

import pytest

from tokenloom.internal.parameters import TABLE

HTML = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


def test_a_browser_at_the_root_is_sent_to_the_page_by_a_relative_url(mesh):
    assert mesh.gateway.get("/", headers=HTML).headers["location"] == "ui"
    assert mesh.gateway.get("/ui/").headers["location"] == "../ui"


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/", {}),
        ("/", {"accept": "text/html, image/gif, */*; q=.2", "user-agent": "Java/17.0.2"}),
        ("/health", HTML),
        ("/models/test/stub", HTML),
    ],
)
def test_health_checks_stay_health_checks(mesh, path, headers):
    assert mesh.gateway.get(path, headers=headers).json() == {"status": "ok"}


def test_the_policy_allows_only_the_gateways_own_files(mesh):
    policy = mesh.gateway.get("/ui").headers["content-security-policy"]
    sources = dict(directive.split(" ", 1) for directive in policy.split("; "))

    assert sources.pop("require-trusted-types-for") == "'script'"
    assert sources["default-src"] == "'none'"
    assert set(sources.values()) == {"'self'", "'none'"}


@pytest.mark.parametrize("name", ["missing.js", "routes.py", "..%2Froutes.py", "chat"])
def test_no_other_file_is_served(mesh, name):
    assert mesh.gateway.get(f"/ui/{name}").json()["error"]["code"] == "route_not_found"


def test_the_settings_take_the_range_that_the_gateway_takes(mesh):
    fields = r'name="(\w+)" data-min="(\S+)" data-max="(\S+)"'
    ranges = {name: ends for name, *ends in re.findall(fields, mesh.gateway.get("/ui").text)}

    assert ranges.pop("seed") == ["0", str(2**64 - 1)]
    assert ranges.pop("max_tokens")[0] == "1"  # 0 would ask for no answer
    for name, (low, high) in ranges.items():
        assert (float(low), float(high)) == (
            TABLE[name].bounds[0],
            TABLE[name].bounds[1] or 2**31 - 1,
        )
