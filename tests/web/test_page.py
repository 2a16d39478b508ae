"""The page in Chromium, through `nodeagent web`, against a live fleet with TLS."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.shell import finish, kill, wait_for
from tests.support.waiting import until
from tests.web.browser import Web

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 360, "height": 740}}
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;"
FAILING = """
import os, time
rank, attempt = os.environ["RANK"], os.environ["NODEAGENT_ATTEMPT"]
print(f"rank {rank} in attempt {attempt}")
if rank == "1": raise ValueError("the loss is nan")
time.sleep(999)
"""


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def tile(page, gpu):
    return page.locator(f"[aria-label^='{gpu} is ']")


def lines(page):
    return page.get_by_role("log").locator(".line > :last-child")


def test_fleet_shows_owners_load_and_idle_gpus_as_they_change(site, visit):
    page = visit()
    expect(page.get_by_role("button", name="Free")).to_contain_text("20 of 20")
    site.hold(100, nodes=1, on_node="crowd-0", name="busy")
    notebook = site.hold(0, gpus=2, user="eve", name="notebook")
    expect(tile(page, "crowd-0:7")).to_contain_text(re.compile(r"adabusy(9\d|100)%mem 85%"))
    expect(page.locator(".gpu.idle")).to_have_text([re.compile("evenotebookidle")] * 2)
    expect(card(page, "Users").get_by_role("listitem")).to_contain_text(
        ["ada8 GPUs", "eve2 GPUs0% utilisation · 2 idle"]
    )

    page.get_by_role("button", name="Allocated, idle").click()
    expect(page.get_by_role("rowheader")).to_contain_text(["crowd-1"])
    expect(page.get_by_role("row")).to_have_count(1)
    site.admin.cancel(notebook)
    expect(page.get_by_text("No node matches.")).to_be_visible()


def test_gpus_that_no_job_can_have_are_not_free_and_say_why(site, visit):
    page = visit()
    site.admin.drain("crowd-1", reason=MARKUP)
    site.admin.drain("real:2", reason="a loose fan")
    expect(page.get_by_role("button", name="Free")).to_contain_text("11 of 20")
    expect(tile(page, "crowd-1:0")).to_contain_text("unavailable")
    expect(page.get_by_role("row").nth(1)).to_contain_text(MARKUP)
    tile(page, "real:2").hover()
    expect(page.locator("#tip")).to_contain_text(re.compile("is quarantined.*a loose fan"))
    site.admin.resume("crowd-1")
    site.admin.resume("real:2")


def test_queue_gives_reasons_and_the_timeline_shows_who_held_what(site, visit):
    first = site.hold(90, nodes=2, name="first")
    second = site.hold(90, gpus=4, on_node="crowd-1", user="eve", name="second")
    page = visit()
    expect(card(page, "Queue")).to_contain_text(site.admin.status(second).reason)
    page.get_by_role("link", name="Timeline").click()
    expect(page.get_by_role("link", name=re.compile(f"{first.id}.*ada.*GPU 0\u20137.*to now"))).to_have_count(2)
    site.admin.cancel(first)
    expect(page.get_by_role("link", name=re.compile(rf"{second.id}.*eve. crowd-1, GPU \d\u2013\d"))).to_have_count(1)
    expect(page.get_by_role("link", name=re.compile(rf"{first.id}.*to \d"))).to_have_count(2)
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(card(page, "Ended").get_by_role("row", name=first.id)).to_contain_text("cancelled")
    card(page, "Running").get_by_role("link", name="second").click()
    expect(card(page, "Utilisation")).to_contain_text(re.compile(r"latest [89]\d%"))
    expect(card(page, "Memory").get_by_role("img")).to_have_accessible_name(re.compile("latest 78%"))


def test_failed_job_shows_its_first_failure_attempts_start_up_and_each_log(site, visit):
    job = site.run(FAILING, workers=2, retries=1)
    page = visit(f"jobs/{job.id}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("failed")
    expect(card(page, "First failure")).to_contain_text(re.compile("rank 1 exited.*the loss is nan", re.DOTALL))
    expect(card(page, "Attempts").get_by_role("listitem")).to_contain_text(["Attempt 2", "Attempt 1"])
    phases = [re.compile(rf"^{name}[\d.]+m?s$") for name in ("Queue", "Code and venv", "Starting workers")]
    expect(card(page, "Start-up").get_by_role("listitem")).to_have_text(phases)
    expect(card(page, "Ranks").get_by_role("row", name="real").get_by_role("button")).to_have_text(["0 \u2013", "1 ✕"])
    page.get_by_role("button", name="Rank 1").click()
    expect(lines(page).first).to_have_text("rank 1 in attempt 2")
    expect(page.get_by_role("log")).not_to_contain_text("rank 0")
    page.get_by_role("combobox", name="Attempt").select_option("Attempt 1")
    expect(lines(page).first).to_have_text("rank 1 in attempt 1")


def test_log_is_followed_from_near_its_end_and_searched_whole(site, visit, tmp_path):
    program = "print('the Needle (é)'); print(*(f'step {n:09}' for n in range(200_000)), sep='\\n')\n"
    program += f"print('10%', end='\\r')\n{wait_for(tmp_path / 'go')}print('100%')"
    job = site.run(program)
    printed = 0
    for chunk in site.admin.logs(job, follow=True):
        if (printed := printed + len(chunk.data)) > 3_000_016:
            break
    page = visit(f"jobs/{job.id}")
    expect(lines(page).last).to_have_text("10%")
    page.get_by_role("log").scroll_into_view_if_needed()
    expect(lines(page).last).to_be_in_viewport()
    expect(lines(page).first).to_have_text(re.compile(r"^step 000197\d{3}$"))
    (tmp_path / "go").touch()
    expect(lines(page).nth(-2)).to_have_text("step 000199999")
    expect(lines(page).last).to_have_text("100%")
    page.get_by_role("button", name="Show earlier").click()
    expect(lines(page).first).to_have_text(re.compile(r"^step 000191\d{3}$"))

    page.get_by_role("searchbox").fill("STEP 00019999")
    expect(page.locator("mark")).to_have_text(["step 00019999"] * 10)
    page.get_by_role("searchbox").fill("needle (")
    expect(lines(page)).to_have_count(0)
    page.keyboard.press("Enter")
    expect(lines(page)).to_have_text(["the Needle (é)"])


def test_hostile_names_and_log_lines_stay_text_and_fit_a_phone(site, visit):
    name = (MARKUP + "W" * 128)[:128]
    output = f"{MARKUP}\n\x1b[31mred\x1b[0m \x1b]8;;http://x\x07link\n\x00\u202egnp.exe\n".encode() + b"\xff\xfe\n"
    program = f"import os; os.write(1, {output!r} + b'x' * 20_000 + b'\\n')\n"
    failed = site.admin.wait(site.run(f"{program}exit({MARKUP!r})", name=name))
    site.hold(50, nodes=2, name=name)
    site.hold(50, nodes=2, name=name)
    page = visit(f"jobs/{failed.id}", **PHONE)
    shown = [MARKUP, "red link", r"\u0000\u202egnp.exe", "\ufffd\ufffd", "x" * 10_000 + "… [cut short]", MARKUP]
    expect(lines(page)).to_have_text(shown)
    expect(card(page, "First failure")).to_contain_text(MARKUP)
    expect(page).to_have_title(f"{name} · nodeagent")
    for view, where in [(f"jobs/{failed.id}", "h1"), ("", ".gpu"), ("jobs", "td"), ("timeline", ".span")]:
        page.goto(f"{site.webs['ada'].url}#/{view}")
        expect(page.locator(where).filter(has_text=name).first).to_be_visible()
        assert page.locator("main :is(img, script)").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, view
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_job_is_found_and_cancelled_with_the_keyboard_alone(site, visit):
    site.hold(90, nodes=1, on_node="crowd-0")
    job = site.hold(90, nodes=1, on_node="crowd-1", name="wanted")
    page = visit()
    expect(tile(page, "crowd-1:0")).to_contain_text("wanted")
    for key in ["/", "Tab", "Tab", "Tab", "ArrowRight", "ArrowRight", "ArrowDown"]:
        page.keyboard.press(key)
    expect(page.locator("#tip")).to_contain_text(f"wanted ({job.id}), of ada")
    expect(tile(page, "crowd-1:2")).not_to_have_text(tile(page, "crowd-1:2").text_content())  # Focus outlasts updates.
    expect(tile(page, "crowd-1:2")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Cancel job")).to_be_visible()
    for key in ["Tab", "Enter", "Enter"]:  # The dialog's first answer is no.
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert site.admin.status(job).state == "running"
    for key in ["Enter", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    assert {"user": "ada", "job": job.id, "outcome": "ok"}.items() <= next(
        line for line in site.audit_log() if line["action"].endswith("/cancel")
    ).items()


def test_anothers_job_is_shown_without_its_output_or_buttons(site, visit):
    job = site.admin.wait(site.run("exit('the ' + 'canary')"))
    page, hers = visit(f"jobs/{job.id}", user="eve"), site.hold(50, gpus=1)
    expect(card(page, "First failure")).to_contain_text("rank 0 exited with code 1")
    expect(card(page, "Logs")).to_contain_text("Only ada and admins")
    expect(page.locator("main")).not_to_contain_text("the canary")
    page.goto(f"{site.webs['eve'].url}#/jobs/{hers.id}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("running")
    expect(page.get_by_role("button", name="Cancel job")).to_have_count(0)
    page.goto(f"{site.webs['eve'].url}#/jobs/%3Cb%3E%")
    expect(page.locator("main")).to_contain_text("there is no job")


def test_job_is_found_by_a_name_that_an_address_escapes(site, visit):
    job = site.hold(50, gpus=1, name="训练 lr/2")
    expect(visit(f"jobs/{job.name}").locator(".about")).to_contain_text(job.id)


def test_colours_follow_the_system_until_they_are_chosen(visit):
    light, dark = "rgb(245, 246, 248)", "rgb(14, 17, 22)"
    page = visit(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Dark colours", pressed=True).click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_address_signs_in_once_and_a_revoked_token_signs_out(site, visit):
    web = Web(site.shell, site.variables("member", "gone"))
    page, late, address = visit(user=None), visit(user=None), web.address
    web.sign_in(page)
    expect(tile(page, "real:0")).to_be_visible()
    assert "code" not in page.url
    late.goto(address)
    expect(late.locator("#notice")).to_contain_text("not signed in")
    site.admin.revoke(user="gone")
    site.hold(50, gpus=1, name="after")
    expect(page.locator("#notice")).to_contain_text("revoked")
    expect(page.locator("main")).not_to_contain_text("after")
    web.process.terminate()
    finish(web.process)


def test_page_works_straight_from_the_coordinator_with_a_token_as_the_password(site, visit):
    job, password = site.hold(50, gpus=1), site.logins["ada"]["NODEAGENT_TOKEN"]
    page = visit(user=None, ignore_https_errors=True, http_credentials={"username": "", "password": password})
    page.goto(f"{site.endpoints.url}/web/#/jobs/{job.id}")
    page.get_by_role("button", name="Cancel job").click()
    page.get_by_role("button", name="Cancel it").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")


def test_page_says_when_the_coordinator_is_away_and_carries_on(site, visit):
    page = visit()
    expect(tile(page, "real:0")).to_contain_text("free")
    kill(site.coordinator.pid)
    expect(page.locator("#notice")).to_contain_text("the coordinator cannot be reached")
    site.start_coordinator()
    site.run("import time; time.sleep(999)", gpus=4)
    expect(tile(page, "real:0")).to_contain_text("ada")
    expect(page.locator("#notice")).to_be_empty()


def test_page_tells_a_silent_coordinator_from_a_quiet_feed(site, visit):
    page = visit()
    page.clock.install()
    page.reload()
    expect(tile(page, "real:0")).to_contain_text("free")
    site.coordinator.send_signal(signal.SIGSTOP)
    try:
        until(lambda: page.clock.fast_forward(31_000) or "gone silent" in page.locator("#notice").text_content())
    finally:
        site.coordinator.send_signal(signal.SIGCONT)
    expect(page.locator("#notice")).to_be_empty()

    job = site.run("import time; time.sleep(999)")
    first_bytes = """async (path) => {
        const feed = await fetch(path, {headers: {"X-Nodeagent": localStorage.session}});
        return (await feed.body.pipeThrough(new TextDecoderStream()).getReader().read()).value;
    }"""
    assert page.evaluate(first_bytes, f"api/jobs/{job.id}/logs?rank=0").isspace()


@pytest.mark.long
def test_link_opens_the_jobs_ray_dashboard_signed_in(site, visit):
    job = site.run("import time; time.sleep(999)", ray=True)
    page = visit(f"jobs/{job.id}")
    with page.context.expect_page(timeout=120_000) as opened:
        page.get_by_role("link", name="Ray dashboard").click(timeout=120_000)
    dashboard = opened.value
    expect(dashboard).to_have_title("Ray Dashboard", timeout=180_000)  # This request is what starts it.
    expect(dashboard.get_by_text("Recent jobs")).to_be_visible()
    assert dashboard.request.get(f"{dashboard.url.partition('#')[0]}api/jobs/").status == 200
    assert visit(user=None).request.get(f"{dashboard.url.partition('#')[0]}api/jobs/").status == 401
    expect(card(page, "Start-up")).to_contain_text("Starting Ray")
