"""One whole visit in Firefox, behind a path prefix."""

import pytest

from harness.cluster import eventually, free_port
from harness.stub_worker import script
from tests.support.browser import firefox
from tests.support.nginx import start_nginx
from tests.support.page import CODE, LONG, MARKUP, RICH


@pytest.mark.slow
def test_an_answer_is_rendered_resumed_saved_and_copied(mesh, cluster, tmp_path):
    from selenium.webdriver import Keys

    cluster.registries.append(mesh.registry)
    gateway = cluster.gateway("--port", free_port())
    location = f"location /llm/ {{ proxy_pass {gateway.url}/; proxy_set_header Host $http_host; }}"
    port = start_nginx(cluster, tmp_path, location)

    with firefox() as driver:

        def find(selector):
            return eventually(lambda: driver.find_elements("css selector", selector))[-1]

        def texts(selector):
            read = "return [...document.querySelectorAll(arguments[0])].map((n) => n.textContent)"
            return driver.execute_script(read, selector)

        def ask(question):
            find("#message:focus")
            driver.execute_script("document.execCommand('insertText', 0, arguments[0])", question)
            find("#message").send_keys(Keys.ENTER)

        driver.get(f"http://127.0.0.1:{port}/llm/")
        ask(script(RICH))
        find(".exchange[aria-busy=false] table")
        assert MARKUP in texts(".answer p")[0]
        assert texts(".answer [data-kind=kwd]") == ["def", "return"]
        assert texts(".exchange :is(img, b)") == []

        driver.execute_script("delete Navigator.prototype.clipboard")  # as on plain http
        find(".copy-code").click()
        find("#message").send_keys(Keys.CONTROL, "v")
        assert find("#message").get_property("value") == CODE
        find("#message").send_keys(Keys.CONTROL, "a")

        with mesh.brake():
            ask(script(f"{LONG}end"))
            find(".exchange[aria-busy=true] .part")
            gateway.kill()
            eventually(lambda: "HTTP 502" in texts(".outcome")[-1])
            cluster.gateway("--port", gateway.port)
            eventually(lambda: "Reconnecting" not in texts(".outcome")[-1])
            driver.refresh()
            find(".exchange[aria-busy=true] .part")

        find(".exchange + .exchange[aria-busy=false]")
        assert texts(".answer")[1:] == [f"{LONG}end"]
        assert texts("#unsaved") == [""]
